#include "runtime/eval/embeddings.h"

#include <fmt/format.h>

#include <algorithm>

namespace kconv {
namespace {

constexpr std::array kEmbeddingTables{"token_embd.weight", "position_embd.weight", "output.weight"};
// An untrained row may be so small that F16 rounds it to zeros, which changes nothing.
constexpr double kLeastMeanSquare = 1e-8;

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

// A tied head is the embedding.
const SketchedTable* find_table(std::span<const SketchedTable> tables, const std::string& name) {
  const auto found = std::ranges::find(tables, name, &SketchedTable::name);
  if (found != tables.end()) return &*found;
  return name == kEmbeddingTables.back() ? find_table(tables, kEmbeddingTables.front()) : nullptr;
}

}  // namespace

void append_sketch(std::span<const float> values, std::mt19937_64& signs, std::vector<float>& out) {
  out.resize(out.size() + kSketchWidth);
  const std::span<float> sums = std::span(out).last(kSketchWidth);
  for (size_t first = 0; first < values.size(); first += kSketchWidth) {
    const uint64_t bits = signs();
    for (size_t i = 0; i < std::min(kSketchWidth, values.size() - first); ++i) {
      sums[i] += (bits >> i & 1) != 0 ? -values[first + i] : values[first + i];
    }
  }
}

std::vector<SketchedTable> sketch_embeddings(const Model& model) {
  std::vector<SketchedTable> tables;
  for (const char* name : kEmbeddingTables) {
    const TensorPtr tensor = model.find(name);
    if (!tensor) continue;
    const SketchedTable outline{name, tensor->rows()};
    tables.emplace_back(outline).read = [tensor, outline](uint64_t slice) {
      const std::vector<float> values = fetch_values(
          *tensor,
          tensor->whole().with_rows(slice * SketchedTable::kSliceRows, outline.rows_of(slice)));
      std::mt19937_64 signs;
      std::vector<float> sketches;
      for (size_t first = 0; first < values.size(); first += tensor->columns()) {
        append_sketch(std::span(values).subspan(first, tensor->columns()), signs, sketches);
      }
      return sketches;
    };
  }
  return tables;
}

std::optional<std::string> find_unlike_embedding(std::span<const SketchedTable> tables,
                                                 std::span<const SketchedTable> base) {
  for (const char* name : kEmbeddingTables) {
    const SketchedTable* own = find_table(tables, name);
    const SketchedTable* other = find_table(base, name);
    if (own == nullptr || other == nullptr || own->rows != other->rows) continue;
    if (own->name != name && other->name != name) continue;
    for (uint64_t slice = 0; slice < own->slice_count(); ++slice) {
      const std::vector<float> values = own->read(slice);
      const std::vector<float> base_values = other->read(slice);
      for (uint64_t row = 0; row < own->rows_of(slice); ++row) {
        if (is_unlike_row(std::span(values).subspan(row * kSketchWidth, kSketchWidth),
                          std::span(base_values).subspan(row * kSketchWidth, kSketchWidth))) {
          return fmt::format("row {} of {}", slice * SketchedTable::kSliceRows + row, name);
        }
      }
    }
  }
  return std::nullopt;
}

}  // namespace kconv
