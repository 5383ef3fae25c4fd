#include "convert/recipes/stakes.h"

#include <algorithm>

#include "convert/recipes/roles.h"
#include "convert/text.h"

namespace kconv {
namespace {

// Summed over the layers, from probes of GPT-2, SmolLM2 and the bundled model. The first part that
// a name contains decides, and any other has 1.
constexpr auto kTypicalStakes = std::to_array<std::pair<std::string_view, double>>({
    {"attn_qkv", 6},
    {"attn_kv_a", 3},
    {"attn_kv_b", 2},
    {"attn_k_b", 0.4},
    {"attn_q", 0.7},
    {"attn_k", 1.8},
    {"attn_v", 1.5},
    {"_shexp", 0.6},
    {"_exps", 1.2},
    {"ffn_", 1.6},
});

class TypicalStakes {
 public:
  explicit TypicalStakes(std::span<const Exposure> tensors) {
    for (const Exposure& tensor : tensors) {
      last_layer_ = std::max(last_layer_, LayerName(tensor.section->name).layer.value_or(0));
      is_tied_ = is_tied_ && role_of(tensor.section->name) != Role::kOutput;
    }
  }

  bool is_tied() const { return is_tied_; }

  double of(std::string_view name) const {
    if (role_of(name) == Role::kOutput) return 3;
    if (role_of(name) == Role::kEmbedding) return is_tied_ ? 15 : 3;
    const auto* found = std::ranges::find_if(
        kTypicalStakes, [&](const auto& entry) { return contains(name, entry.first); });
    const double share = (found == kTypicalStakes.end() ? 1 : found->second) /
                         (static_cast<double>(last_layer_) + 1);
    const std::optional<uint64_t> layer = LayerName(name).layer;
    return layer == 0 || layer == last_layer_ ? 1.5 * share : share;
  }

 private:
  uint64_t last_layer_ = 0;
  bool is_tied_ = true;
};

// 0 if it is not known.
double measured_stake(const Exposure& tensor, bool is_tied, const Statistics& statistics) {
  const Section& section = *tensor.section;
  if (section.name == "token_embd.weight" && !is_tied) {
    return statistics.sensitivity(kLookUpName) * tensor.row.energy /
           static_cast<double>(section.tensor->columns());
  }
  const Importance* importance = section.importance.get();
  if (importance == nullptr || importance->is_estimate() || importance->is_uniform()) return 0;
  return statistics.sensitivity(tensor.entry_name) * tensor.row.weighted_energy;
}

}  // namespace

Stakes stakes_of(std::span<const Exposure> tensors, const Statistics* statistics) {
  const TypicalStakes typical(tensors);
  std::vector<double> ratios;
  Stakes stakes;
  for (const Exposure& tensor : tensors) {
    const double stake =
        statistics != nullptr ? measured_stake(tensor, typical.is_tied(), *statistics) : 0;
    stakes.values.push_back(stake);
    if (stake > 0) ratios.push_back(stake / typical.of(tensor.section->name));
  }
  stakes.measured = ratios.size();
  std::ranges::sort(ratios);
  const double scale = ratios.empty() ? 1 : ratios[ratios.size() / 2];
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (stakes.values[i] == 0) stakes.values[i] = typical.of(tensors[i].section->name) * scale;
  }
  return stakes;
}

}  // namespace kconv
