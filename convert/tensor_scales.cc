#include "convert/tensor_scales.h"

#include <algorithm>

#include "convert/graph/computed.h"
#include "convert/text.h"
#include "quant/error.h"

namespace kconv {
namespace {

// A part of the names of the modules whose scale llama.cpp applies. Elsewhere it refuses the tensor
// or, worse, loads it and leaves it unused.
constexpr std::array<std::pair<std::string_view, std::string_view>, 9> kScaledModules{
    {{"llama", ""},
     {"qwen2", ""},
     {"qwen3", ""},
     {"qwen3moe", ""},
     {"gpt2", ""},
     {"deepseek2", ".ffn_"},
     {"deepseek2", ".attn_output"},
     {"kimi-k3", "_exps"},
     {"kimi-k31", "_exps"}}};

bool was_scaled_in_0_1(const Model& model, const std::string& module, const Factored& parts) {
  const std::string_view architecture = model.metadata.string("general.architecture");
  return (architecture == "llama" || architecture.starts_with("qwen3")) && module != "output" &&
         model.find(module + ".bias") == nullptr && parts.blocks->exact_codec() == kNVFP4;
}

}  // namespace

bool applies_scale(const Model& model, const std::string& module) {
  if (module.starts_with("blk.") ? module.ends_with("ffn_gate_inp") : module != "output") {
    return false;
  }
  return std::ranges::any_of(kScaledModules, [&](const auto& row) {
    return row.first == model.metadata.string("general.architecture") &&
           contains(module, row.second);
  });
}

void split_off_scales(Model& model, bool as_in_0_1) {
  std::vector<NamedTensor> tensors;
  for (const NamedTensor& named : model.tensors) {
    const std::string module = stem_of(named.name, ".weight");
    const std::optional<Factored> parts = named.tensor->factored();
    if (parts && applies_scale(model, module) &&
        (!as_in_0_1 || was_scaled_in_0_1(model, module, *parts))) {
      tensors.insert(tensors.end(),
                     {{named.name, parts->blocks}, {module + ".scale", parts->factors}});
    } else {
      tensors.push_back(named);
    }
  }
  model.tensors = std::move(tensors);
}

void fold_in_scales(Model& model) {
  std::vector<std::string> used;
  for (NamedTensor& named : model.tensors) {
    const std::string module = stem_of(named.name, ".weight");
    const TensorPtr factors = module.empty() ? nullptr : model.find(module + ".scale");
    if (factors == nullptr) continue;
    const Shape& shape = named.tensor->shape();
    if (factors->shape() != Shape{shape.size() == 3 ? shape[0] : 1} || !factors->yields(kF32) ||
        !named.tensor->yields(kF32)) {
      fail_input("{} is not one number for each matrix of its weight; convert the model again",
                 factors->origin(0));
    }
    named.tensor = multiplied_out({named.tensor, factors});
    // This one scales activations that krun does not round to four bits.
    used.insert(used.end(), {module + ".scale", module + ".input_scale"});
  }
  std::erase_if(model.tensors, [&](const NamedTensor& named) {
    return std::ranges::count(used, named.name) != 0;
  });
}

}  // namespace kconv
