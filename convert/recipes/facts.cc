#include "convert/recipes/facts.h"

namespace kconv {
namespace {

uint32_t fact_if(bool holds, Fact fact) { return holds ? fact : 0; }

// llama.cpp names a model's size after its number of layers.
bool is_70b(std::string_view architecture, uint64_t layers, bool shares_keys) {
  if (architecture == "jais2") return layers == 68;
  return layers == 80 && ((architecture == "llama" && shares_keys) || architecture == "qwen2" ||
                          architecture == "deci" || architecture == "olmo");
}

}  // namespace

Facts::Facts(const Model& model, uint64_t layers, bool is_calibrated)
    : layers_(layers), experts_(model.metadata.count(model.key("expert_count"), 0)) {
  const std::string_view architecture = model.metadata.string("general.architecture");
  const uint64_t heads = model.metadata.first_count(model.key("attention.head_count"), 0);
  const uint64_t key_heads =
      model.metadata.first_count(model.key("attention.head_count_kv"), heads);
  of_model_ = fact_if(key_heads != 0 && heads / key_heads >= 4, kGroupedQuery) |
              fact_if(experts_ >= 4, kFourExperts) | fact_if(experts_ == 8, kEightExperts) |
              fact_if(is_calibrated, kCalibrated) | fact_if(architecture == "falcon", kFalcon) |
              fact_if(is_70b(architecture, layers, heads != key_heads), k70B);
  for (const NamedTensor& named : model.tensors) {
    if (role_of(named.name) == Role::kValue) ++values_;
  }
}

uint32_t Facts::next(const NamedTensor& named, Role role) {
  const uint64_t ordinal = seen_[role]++;
  const bool is_by_layer = role != Role::kValue && experts_ > 1;
  const uint64_t i = is_by_layer ? LayerName(named.name).layer.value_or(ordinal) : ordinal;
  const uint64_t n = role == Role::kValue ? values_ : layers_;
  const bool is_first = i < n / 8;
  const bool is_last = i >= 7 * n / 8;
  return of_model_ | fact_if(i < 2, kFirstTwo) | fact_if(i < 4, kFirstFour) |
         fact_if(i < n / 16, kFirstSixteenth) | fact_if(is_first, kFirstEighth) |
         fact_if(is_last, kLastEighth) |
         fact_if(is_first || is_last || (i - n / 8) % 3 == 2, kSensitive) |
         fact_if(ordinal < n / 8, kFirstFew) | fact_if(is_routed_expert(named.name), kRouted);
}

}  // namespace kconv
