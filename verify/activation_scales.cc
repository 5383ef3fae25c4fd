#include "verify/activation_scales.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "convert/sources/quantization.h"
#include "convert/sources/weights.h"
#include "convert/text.h"
#include "formats/io/path.h"

namespace kconv {
namespace {

// Whether the config has scales of inputs stored, and not found while running.
bool calls_for_scales(const Checkpoint& checkpoint) {
  const Json& settings = quantization_config(checkpoint.config());
  return settings["activation_scheme"].text() == "static" ||
         std::ranges::any_of(settings["config_groups"].items(), [](const Json& group) {
           const Json& inputs = group["input_activations"];
           return inputs.is_object() && inputs["dynamic"].boolean() != true;
         });
}

bool has_scales(const Checkpoint& checkpoint) {
  return std::ranges::any_of(checkpoint.tensors(), is_for_activations, &StoredTensor::name);
}

std::vector<float> values_of(const StoredTensor& tensor) {
  const Codec* codec = tensor.dtype->codec;
  if (codec == nullptr) return {};
  std::vector<uint8_t> bytes(tensor.data.size_bytes);
  tensor.data.input->file->read(tensor.data.offset_bytes, bytes);
  std::vector<float> values(element_count(tensor.shape));
  codec->decode(bytes, values);
  return values;
}

}  // namespace

void check_activation_scales(const Checkpoint& found, const Checkpoint& source, Verdict& verdict) {
  const auto is_usable = [](float scale) { return std::isfinite(scale) && scale > 0; };
  uint64_t unjudged = 0;
  for (const StoredTensor& tensor : found.tensors()) {
    if (!is_for_activations(tensor.name) || !tensor.name.ends_with("scale")) continue;
    const std::vector<float> values = values_of(tensor);
    const StoredTensor* given = source.find(tensor.name);
    if (given != nullptr && source.has_data(given->data) && values_of(*given) == values) continue;
    if (std::ranges::all_of(values, is_usable)) {
      ++unjudged;
    } else {
      verdict.problems.push_back(tensor_problem(ProblemKind::kMalformed, tensor.data.input->path,
                                                tensor.name, "is not a positive, finite scale"));
    }
  }
  if (unjudged != 0) {
    verdict.warnings.push_back(fmt::format("{}: {} of activations had nothing to be compared with",
                                           found.folder(), count_of(unjudged, "scale")));
  }
  if (!calls_for_scales(found) || found.is_partial()) return;
  if (calls_for_scales(source)) {
    for (const StoredTensor& tensor : source.tensors()) {
      if (is_for_activations(tensor.name) && tensor.name.ends_with("scale") &&
          found.find(tensor.name) == nullptr) {
        verdict.problems.push_back(missing_tensor(found.folder(), tensor.name));
      }
    }
  } else if (!has_scales(found)) {
    verdict.problems.push_back(
        key_problem(ProblemKind::kMissing, join_path(found.folder(), kConfigName),
                    "quantization_config", "calls for scales of activations, and there are none"));
  }
}

}  // namespace kconv
