#include "convert/tensor_scales.h"

#include <algorithm>

#include "convert/graph/computed.h"
#include "convert/text.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Elsewhere llama.cpp refuses the tensor or, worse, loads it and leaves it unused. It also scales a
// bias along with the product.
bool applies_scale(const Model& model, const std::string& module) {
  static constexpr std::array<std::string_view, 3> kAware{"llama", "qwen3", "qwen3moe"};
  return module.starts_with("blk.") && !module.ends_with("ffn_gate_inp") &&
         std::ranges::count(kAware, model.metadata.string("general.architecture")) != 0 &&
         model.find(module + ".bias") == nullptr;
}

}  // namespace

void split_off_scales(Model& model) {
  std::vector<NamedTensor> tensors;
  for (const NamedTensor& named : model.tensors) {
    const std::string module = stem_of(named.name, ".weight");
    const std::optional<Factored> parts = named.tensor->factored();
    if (parts && applies_scale(model, module)) {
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
