#include "runtime/eval/covariance_sums.h"

#include <fmt/format.h>

#include "convert/recipes/roles.h"
#include "formats/hash.h"

namespace kconv {
namespace {

// An expert's own input sees few tokens and is hardly correlated, so it is not worth gigabytes.
constexpr uint64_t kMostInputBytes = 128 * kMiB;

std::optional<Bands> bands_for(uint64_t matrices, uint64_t columns) {
  if (columns % kPanelColumns != 0) return std::nullopt;
  for (uint64_t most = kMostBandColumns; most >= 256; most /= 2) {
    const Bands bands = Bands::even(columns, most);
    if (kF32.bytes_for(matrices * bands.floats()) <= kMostInputBytes) return bands;
  }
  return std::nullopt;
}

}  // namespace

void CovarianceSums::list(const WeightInputs& in, bool is_wanted) {
  std::vector<float> values(in.values.heads * in.values.width);
  for (size_t head = 0; head < in.values.heads; ++head) {
    backend_.download(in.values.rows(0, 1).head(head),
                      std::span(values).subspan(head * in.values.width, in.values.width));
  }
  const bool tells_nothing = std::ranges::all_of(values, [](float value) { return value == 0; });
  const std::string contents =
      fmt::format("{} {} {}", LayerName(in.name).layer.value_or(UINT64_MAX), in.values.heads,
                  hash_of(writable_bytes(std::span(values))).hex());
  std::string name(in.name);
  if (const auto same = by_contents_.find(contents); same != by_contents_.end()) {
    name = same->second;
  } else if (tells_nothing && in.is_expert && !in.name.ends_with("down_exps.weight") &&
             inputs_.contains(experts_input_) &&
             inputs_.at(experts_input_).bands.columns == in.values.width) {
    name = experts_input_;
  } else if (const std::optional<Bands> bands = bands_for(in.matrix_count, in.values.width)) {
    inputs_.emplace(name, Input{*bands, std::vector<uint64_t>(in.matrix_count)});
    if (!in.is_expert && !tells_nothing) by_contents_.emplace(contents, name);
  } else {
    return;
  }
  if (in.name.ends_with("ffn_gate_inp.weight") || in.name.ends_with("ffn_routed_input")) {
    experts_input_ = name;
  }
  std::vector<std::string>& weights = inputs_.at(name).weights;
  if (is_wanted && std::ranges::count(weights, in.name) == 0) weights.emplace_back(in.name);
}

size_t CovarianceSums::declare(GgufMetadata& metadata) {
  std::erase_if(inputs_, [](const auto& entry) { return entry.second.weights.empty(); });
  std::vector<CovarianceUse> uses;
  for (auto& [name, input] : inputs_) {
    const auto [sums, tokens] = covariance_tensors(name, input.tokens.size(), input.bands.columns,
                                                   input.bands.band_columns);
    input.sums_place = draft_.declare(sums, name);
    input.tokens_place = draft_.declare(tokens, name);
    draft_.declare_counters(std::span(input.tokens));
    for (const std::string& weight : input.weights) {
      uses.push_back({weight, name, input.bands.band_columns});
    }
  }
  if (!uses.empty()) list_covariances(uses, metadata);
  return inputs_.size();
}

void CovarianceSums::add(const WeightInputs& in) {
  const auto found = inputs_.find(in.name);
  if (found == inputs_.end()) return;
  Input& input = found->second;
  const Bands& bands = input.bands;
  for (size_t head = 0; head < in.values.heads; ++head) {
    const size_t matrix = in.matrix + head;
    input.tokens[matrix] += in.values.tokens;
    const std::span<float> sums = draft_.sums(input.sums_place).subspan(matrix * bands.floats());
    for (uint64_t band = 0; band < bands.count(); ++band) {
      const View values = in.values.head(head).part(bands.first_column(band), bands.width(band));
      for_each_slice(values.tokens, [&](size_t first, size_t count) {
        add_band(values.rows(first, count), sums.subspan(bands.first_float(band)));
      });
    }
  }
}

void CovarianceSums::add_band(View values, std::span<float> triangle) {
  // Tokens a power of two apart would all fall into the same few sets of the cache.
  const size_t stride = values.width + 16;
  dense_.resize(values.tokens * values.width);
  padded_.resize(values.tokens * stride);
  backend_.download(values, dense_);
  for (size_t token = 0; token < values.tokens; ++token) {
    std::copy_n(&dense_[token * values.width], values.width, &padded_[token * stride]);
  }
  workers_.run(values.width / kPanelColumns, 1, [&](size_t task) {
    add_to_panel(padded_.data(), stride, values.tokens, values.width - (task + 1) * kPanelColumns,
                 triangle.data());
  });
}

void CovarianceSums::write_counts() {
  for (const auto& [name, input] : inputs_) {
    std::ranges::copy(input.tokens, draft_.sums(input.tokens_place).begin());
  }
}

}  // namespace kconv
