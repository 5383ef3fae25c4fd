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

// Whether the scales of such a scheme are stored, and not found while running.
bool is_static(const Json& scheme) {
  return scheme.is_object() && scheme["dynamic"].boolean() != true;
}

bool has_static_inputs(const Json& group) { return is_static(group["input_activations"]); }

bool calls_for_scales(const Json& settings) {
  return settings["activation_scheme"].text() == "static" ||
         std::ranges::any_of(settings["config_groups"].items(), has_static_inputs);
}

// The first packed module without a scale for its inputs, where all must have one. Experts may
// share theirs.
std::string unscaled_module(const Checkpoint& checkpoint, const Json& settings) {
  if (!std::ranges::all_of(settings["config_groups"].items(), has_static_inputs)) return "";
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    std::string module =
        stem_of(tensor.name, ".weight_scale") + stem_of(tensor.name, ".weight_scale_inv");
    const auto has = [&](const char* ending) {
      return checkpoint.find(module + ending) != nullptr;
    };
    if (!module.empty() && !contains(module, ".experts.") && !contains(module, "embed") &&
        !has(".input_scale") && !has(".input_global_scale") && !has(".activation_scale")) {
      return module;
    }
  }
  return "";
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

void report_absent_scales(const Checkpoint& found, const Checkpoint& source, Verdict& verdict) {
  const Json& settings = quantization_config(found.config());
  const bool needs_inputs = calls_for_scales(settings);
  const size_t earlier = verdict.problems.size();
  for (const StoredTensor& tensor : source.tensors()) {
    const std::string& name = tensor.name;
    const bool is_for_cache = name.ends_with(".k_scale") || name.ends_with(".v_scale");
    if ((is_for_cache ? is_static(settings["kv_cache_scheme"]) : needs_inputs) &&
        is_for_activations(name) && name.ends_with("scale") && found.find(name) == nullptr) {
      verdict.problems.push_back(missing_tensor(found.folder(), name));
    }
  }
  if (!needs_inputs || verdict.problems.size() != earlier) return;
  const std::string module = unscaled_module(found, settings);
  if (module.empty() &&
      std::ranges::any_of(found.tensors(), is_for_activations, &StoredTensor::name)) {
    return;
  }
  verdict.problems.push_back(key_problem(
      ProblemKind::kMissing, join_path(found.folder(), kConfigName), "quantization_config",
      fmt::format("calls for scales of activations, and {} has none",
                  module.empty() ? "the model" : module)));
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
  if (!found.is_partial()) report_absent_scales(found, source, verdict);
}

}  // namespace kconv
