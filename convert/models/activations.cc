#include "convert/models/activations.h"

#include <algorithm>

#include "convert/text.h"
#include "formats/json_writer.h"
#include "formats/letter_case.h"

namespace kconv {
namespace {

// Of a model that mixes both kinds of layer, none is rounded.
bool rounds_inputs(const Checkpoint& checkpoint) {
  const auto is_weights_only = [](const Json& settings) {
    return contains(lower_case(JsonWriter().value(settings).finish()), "w4a16_nvfp4");
  };
  const auto is_input_scale = [](const StoredTensor& tensor) {
    return tensor.name.ends_with("input_scale") || tensor.name.ends_with("input_global_scale");
  };
  return std::ranges::any_of(checkpoint.tensors(), is_input_scale) &&
         !is_weights_only(checkpoint.config()) &&
         !is_weights_only(checkpoint.companion_json("hf_quant_config.json"));
}

}  // namespace

void describe_activations(const Checkpoint& checkpoint, Model& model) {
  std::vector<std::string> names;
  for (const NamedTensor& named : model.tensors) {
    if (named.tensor->exact_codec() == kNVFP4) names.push_back(named.name);
  }
  if (names.empty() || rounds_inputs(checkpoint)) return;
  model.metadata.set_strings("general.tensor_extra.name", names);
  model.metadata.set_bools("general.tensor_extra.prec_a4", std::vector<bool>(names.size()));
}

}  // namespace kconv
