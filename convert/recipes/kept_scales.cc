#include "convert/recipes/kept_scales.h"

#include "convert/recipes/pruning.h"
#include "convert/tensor_scales.h"
#include "convert/text.h"

namespace kconv {

void split_off_kept_scales(Model& model, const TypeOptions& options,
                           const std::set<uint64_t>& pruned_layers, bool is_calibrated) {
  if (options.uses_mixes_of_0_1 && options.mix->base != nullptr) return;
  const Model whole{GgufMetadata(), model.tensors};
  split_off_scales(model, options.uses_mixes_of_0_1);
  if (options.mix->base == nullptr || model.tensors.size() == whole.tensors.size()) return;

  const uint64_t layers = model.metadata.count(model.key("block_count"), 0);
  // Mixes and rules go by the layers' numbers in the output.
  Model pruned = model;
  const std::vector<size_t> places = prune_layers(pruned, pruned_layers);
  const Recipe recipe =
      choose_types(pruned, options, {.layers = layers, .is_calibrated = is_calibrated});
  std::set<std::string> unused_scales;
  for (size_t i = 0; i < places.size(); ++i) {
    auto& [name, tensor] = model.tensors[places[i]];
    const TensorPtr original = whole.find(name);
    if (original == nullptr || original == tensor) continue;
    if (*recipe.choices[i].type == tensor->native_codec()) continue;
    tensor = original;
    unused_scales.insert(stem_of(name, ".weight") + ".scale");
  }
  std::erase_if(model.tensors,
                [&](const NamedTensor& named) { return unused_scales.contains(named.name); });
}

}  // namespace kconv
