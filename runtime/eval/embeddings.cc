#include "runtime/eval/embeddings.h"

#include <fmt/format.h>

namespace kconv {
namespace {

// An untrained row may be so small that F16 rounds it to zeros, which changes nothing.
constexpr double kLeastMeanSquare = 1e-10;

bool is_unlike_row(std::span<const float> row, std::span<const float> base) {
  double error = 0;
  double energy = 0;
  for (size_t i = 0; i < row.size(); ++i) {
    const double difference = double{row[i]} - base[i];
    error += difference * difference;
    energy += double{base[i]} * base[i];
  }
  return error >= energy && error > kLeastMeanSquare * static_cast<double>(row.size());
}

}  // namespace

std::optional<std::string> find_unlike_embedding(const Model& model, const Model& base) {
  for (const char* name : {"token_embd.weight", "position_embd.weight", "output.weight"}) {
    const auto table = model.find(name);
    const auto base_table = base.find(name);
    if (!table || !base_table || table->shape() != base_table->shape()) continue;
    const uint64_t columns = table->columns();
    for (const Tile& tile : cut_tile(table->whole(), std::max(columns, 256 * kKiB))) {
      const std::vector<float> values = fetch_values(*table, tile);
      const std::vector<float> base_values = fetch_values(*base_table, tile);
      for (uint64_t row = 0; row < tile.row_count; ++row) {
        if (is_unlike_row(std::span(values).subspan(row * columns, columns),
                          std::span(base_values).subspan(row * columns, columns))) {
          return fmt::format("row {} of {}", tile.first_row + row, name);
        }
      }
    }
  }
  return std::nullopt;
}

}  // namespace kconv
