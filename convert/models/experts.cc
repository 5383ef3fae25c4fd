#include "convert/models/experts.h"

#include <fmt/format.h>

#include "convert/graph/transforms.h"
#include "convert/graph/widened.h"

namespace kconv {

void map_routed_experts(TensorMap& map, const std::string& from, const std::string& to,
                        uint64_t count, const Shape& gate_shape) {
  const uint64_t width = gate_shape[0];
  const uint64_t inputs = gate_shape[1];
  const auto put = [&](std::string_view role, TensorPtr tensor) {
    map.put(fmt::format("{}ffn_{}_exps.weight", to, role), std::move(tensor));
  };
  if (map.has(from + "experts.gate_up_proj")) {
    const TensorPtr fused = map.take(from + "experts.gate_up_proj", {count, 2 * width, inputs});
    put("gate", slice_groups(fused, count, 0, width));
    put("up", slice_groups(fused, count, width, width));
    put("down", map.take(from + "experts.down_proj", {count, inputs, width}));
    return;
  }
  const bool is_numbered =
      map.has(from + "experts.0.w1.weight") ||
      (from.ends_with("block_sparse_moe.") && !map.has(from + "experts.0.gate_proj.weight"));
  for (const auto& [role, number] :
       {std::pair<std::string, std::string>("gate", "w1"), {"up", "w3"}, {"down", "w2"}}) {
    const std::string matrix = is_numbered ? number : role + "_proj";
    const Shape shape = role == "down" ? Shape{inputs, width} : gate_shape;
    std::vector<TensorPtr> parts;
    for (uint64_t expert = 0; expert < count; ++expert) {
      parts.push_back(map.take(fmt::format("{}experts.{}.{}.weight", from, expert, matrix), shape));
    }
    if (!map.weights().repacks_as_0_1()) parts = widened_alike(std::move(parts));
    put(role, stack(std::move(parts)));
  }
}

void describe_expert_counts(const ModelConfig& config, uint64_t count, Model& model) {
  const uint64_t used = config.size("num_experts_per_tok");
  if (used > count) config.refuse("num_experts_per_tok", "at most the number of experts");
  model.set_count("expert_count", count);
  model.set_count("expert_used_count", used);
}

}  // namespace kconv
