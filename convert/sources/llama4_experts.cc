#include "convert/sources/llama4_experts.h"

#include <utility>

#include "convert/graph/transforms.h"
#include "convert/sources/adapter_tensors.h"
#include "convert/sources/model_config.h"
#include "convert/sources/settings_keys.h"
#include "convert/text.h"
#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Takes each expert's matrices of these `roles` out of `singles`.
Weight take_stack(WeightsByName& singles, const std::string& prefix,
                  const std::vector<std::string_view>& roles, const ModelConfig& config) {
  const uint64_t experts = config.size("num_local_experts", 16);
  std::vector<TensorPtr> parts;
  Weight joined{};
  for (uint64_t i = 0; i < experts * roles.size(); ++i) {
    const std::string name =
        fmt::format("{}{}.{}_proj.weight", prefix, i / roles.size(), roles[i % roles.size()]);
    const auto node = singles.extract(name);
    if (node.empty() || !has_floats(node.mapped(), 2) ||
        (i != 0 && node.mapped().shape() != joined.shape())) {
      fail_input("{}: calls for \"{}\", which is missing or misshapen; download the model again",
                 config.origin(), name);
    }
    const Weight& part = node.mapped();
    parts.push_back(part.tensor);
    if (i == 0) {
      joined = part;
    } else {
      joined.stored_bytes += part.stored_bytes;
      joined.adapter_bytes += part.adapter_bytes;
      joined.is_packed |= part.is_packed;
      joined.is_adapted |= part.is_adapted;
    }
  }
  const Shape shape{experts, roles.size() * joined.shape()[0], joined.shape()[1]};
  joined.name = prefix + (roles.size() == 1 ? "down_proj" : "gate_up_proj");
  joined.tensor = transpose(reshape(stack(std::move(parts)), shape));
  joined.scales = nullptr;
  joined.group_weights = 1;  // the groups now run down the columns
  return joined;
}

}  // namespace

void stack_llama4_experts(const Checkpoint& checkpoint, std::vector<Weight>& weights) {
  const ModelConfig config(checkpoint.config(), join_path(checkpoint.folder(), kConfigName));
  if (!is_among(config["model_type"].text(), "llama4 llama4_text") || checkpoint.is_partial()) {
    return;
  }
  constexpr std::string_view kExperts = ".feed_forward.experts.";
  WeightsByName singles;
  std::erase_if(weights, [&](const Weight& weight) {
    return contains(weight.name, kExperts) && weight.name.ends_with("_proj.weight") &&
           singles.emplace(weight.name, weight).second;
  });
  while (!singles.empty()) {
    const std::string& name = singles.begin()->first;
    const std::string prefix = name.substr(0, name.find(kExperts) + kExperts.size());
    weights.push_back(take_stack(singles, prefix, {"gate", "up"}, config));
    weights.push_back(take_stack(singles, prefix, {"down"}, config));
    if (const auto extra = singles.lower_bound(prefix);
        extra != singles.end() && extra->first.starts_with(prefix)) {
      fail_input("{}: has no place for \"{}\"; use the config that came with these weights",
                 config.origin(), extra->first);
    }
  }
}

}  // namespace kconv
