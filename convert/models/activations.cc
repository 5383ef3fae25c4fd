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

void describe_activations(const Checkpoint& checkpoint, std::span<const NamedTensor> tensors,
                          GgufMetadata& metadata) {
  std::vector<std::string> names;
  for (const NamedTensor& named : tensors) {
    if (named.tensor->exact_codec() == kNVFP4) names.push_back(named.name);
  }
  if (names.empty() || rounds_inputs(checkpoint)) return;
  metadata.set_strings(kListedTensorsKey, names);
  metadata.set_bools(kWideInputsKey, std::vector<bool>(names.size()));
}

bool has_flag_for_each_tensor(const GgufMetadata& metadata) {
  if (!metadata.has(kListedTensorsKey)) return true;
  const uint64_t count = metadata.strings(kListedTensorsKey).size();
  const auto flags =
      std::ranges::find(metadata.entries(), kWideInputsKey, &GgufMetadata::Entry::key);
  return flags != metadata.entries().end() && flags->type == GgufType::kArray &&
         flags->encoded.starts_with(GgufMetadata::array_head(GgufType::kBool, count));
}

std::set<std::string_view> tensors_with_wide_inputs(const GgufMetadata& metadata) {
  std::set<std::string_view> wide;
  if (!metadata.has(kListedTensorsKey) || !has_flag_for_each_tensor(metadata)) return wide;
  const std::vector<std::string_view> names = metadata.strings(kListedTensorsKey);
  const std::string& flags =
      std::ranges::find(metadata.entries(), kWideInputsKey, &GgufMetadata::Entry::key)->encoded;
  for (size_t i = 0; i < names.size(); ++i) {
    if (flags[flags.size() - names.size() + i] == 0) wide.insert(names[i]);
  }
  return wide;
}

}  // namespace kconv
