#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>

#include "convert/models/activations.h"
#include "convert/models/decoder.h"
#include "convert/models/gguf_model.h"
#include "convert/models/yarn.h"
#include "convert/recipes/roles.h"
#include "convert/tensor_scales.h"
#include "convert/text.h"
#include "verify/meaning.h"
#include "verify/settings.h"
#include "verify/values.h"

namespace kconv {
namespace {

// Layers for multi-token prediction come last, and take no part in the logits.
bool is_for_prediction(const Model& model, std::string_view name) {
  const uint64_t added = model.metadata.count(model.key("nextn_predict_layers"), 0);
  return added != 0 && LayerName(name).layer.value_or(0) + added >=
                           model.metadata.count(model.key("block_count"));
}

// Only some kernels round activations or the cache by these, and kconv leaves them out.
bool is_activation_scale(std::string_view name) {
  return name.ends_with(".input_scale") || name.ends_with(".k_scale") || name.ends_with(".v_scale");
}

// A source that is a GGUF may have the same. Of an architecture that kconv does not write, it is
// not known where they count.
void report_unapplied_scales(const Model& found, const Model& expected, Verdict& verdict) {
  for (const NamedTensor& named : found.tensors) {
    const std::string module = stem_of(named.name, ".scale");
    if (module.empty() || !found.find(module + ".weight") || expected.find(named.name) ||
        applies_scale(found, module)) {
      continue;
    }
    verdict.problems.push_back(tensor_problem(
        applies_scale(found, "blk.0.ffn_up_exps") ? ProblemKind::kDiffers : ProblemKind::kUnchecked,
        found.metadata.origin(), named.name, "is a scale that llama.cpp may not apply"));
  }
}

void normalize_weights(Model& model) {
  std::vector<NamedTensor> scales;
  std::ranges::copy_if(model.tensors, std::back_inserter(scales), is_activation_scale,
                       &NamedTensor::name);
  std::erase_if(model.tensors,
                [](const NamedTensor& named) { return is_activation_scale(named.name); });
  normalize_tensors(model);
  model.tensors.insert(model.tensors.end(), scales.begin(), scales.end());
}

// kconv stores a YaRN ramp that llama.cpp would not follow as its divisors. If `found` states that
// ramp in keys, takes it out of both models and returns true.
bool cancel_same_ramp(Model& found, Model& expected) {
  constexpr std::string_view kDivisors = "rope_freqs.weight";
  const std::string prefix = found.key("rope.scaling.");
  const TensorPtr stored = expected.find(kDivisors);
  if (!stored || found.find(kDivisors) || found.metadata.string(prefix + "type", "") != "yarn") {
    return false;
  }
  Settings settings = settings_of(found.metadata);
  const auto number = [&](const std::string& key) {
    const std::vector<double>& numbers = settings[key].numbers;
    return numbers.empty() ? 0 : numbers.front();
  };
  const Yarn yarn{number(prefix + "factor"), number(prefix + "original_context_length"),
                  number(prefix + "yarn_beta_fast"), number(prefix + "yarn_beta_slow"),
                  number(prefix + "yarn_truncate") != 0};
  const auto is_near = [](float a, float b) { return std::abs(a - b) <= 1e-5 * b; };
  if (number(prefix + "yarn_ext_factor") != 1 || number(prefix + "yarn_log_multiplier") != 0 ||
      !std::ranges::equal(yarn.divisors(2 * stored->columns(), number(found.key("rope.freq_base"))),
                          fetch_values(*stored, stored->whole()), is_near)) {
    return false;
  }
  const double magnitude = number(prefix + "attn_factor") * yarn_magnitude(yarn.factor);
  found.metadata.remove_if([&](std::string_view key) { return key.starts_with(prefix); });
  found.set_real("rope.scaling.attn_factor", magnitude);
  std::erase_if(expected.tensors,
                [&](const NamedTensor& named) { return named.name == kDivisors; });
  return true;
}

// Where the keys mean the source's model, and krun runs that, but llama.cpp reads them otherwise.
void warn_of_keys_for_llama_cpp(const Model& found, const Model& expected, Verdict& verdict) {
  const auto warn = [&](const std::string& key, std::string_view cause) {
    verdict.warnings.push_back(
        key_problem(ProblemKind::kDiffers, found.metadata.origin(), key, cause).message);
  };
  const std::string read = found.key("rope.scaling.attn_factor");
  const std::string ignored = found.key("rope.scaling.yarn_attn_factor");
  if (found.metadata.has(ignored)) {
    const std::vector<double> meant = settings_of(found.metadata)[read].numbers;
    if (!meant.empty() && std::abs(meant.front() - number_in(found.metadata, read, 1)) > 1e-4) {
      warn(ignored,
           "is one that llama.cpp ignores; for llama.cpp, convert the model with this kconv");
    }
  }
  const std::set<std::string_view> wide = tensors_with_wide_inputs(found.metadata);
  for (const std::string_view name : tensors_with_wide_inputs(expected.metadata)) {
    const TensorPtr own = found.find(name);
    const bool is_fp4 = own && (own->exact_codec() == kNVFP4 || own->exact_codec() == kMXFP4);
    if (!is_fp4 || wide.contains(name)) continue;
    warn(std::string(kWideInputsKey), "lets llama.cpp round inputs to 4 bits, unlike the source");
    break;
  }
  const std::string context = found.key("context_length");
  if (found.metadata.has(kWholeContextKey) &&
      number_in(found.metadata, context, 0) != number_in(expected.metadata, context, 0)) {
    warn(context, "is not the length up to which llama.cpp runs the source's model");
  }
}

// Only sizes of 1 at the start of a shape are free.
bool differs_only_in_inner_ones(const Tensor& found, const Tensor& expected) {
  std::array<Shape, 2> shapes{found.shape(), expected.shape()};
  for (Shape& shape : shapes) shape.insert(shape.begin(), 8 - shape.size(), 1);
  if (shapes[0] == shapes[1]) return false;
  for (Shape& shape : shapes) std::erase(shape, 1);
  return shapes[0] == shapes[1];
}

// Each counts by itself, and the smallest turn the fastest.
bool has_same_divisors(const Tensor& found, const Tensor& expected) {
  if (!found.yields(kF32) || !expected.yields(kF32)) return true;
  return std::ranges::equal(fetch_values(found, found.whole()),
                            fetch_values(expected, expected.whole()),
                            [](float a, float b) { return std::abs(a - b) <= 1e-4 * std::abs(b); });
}

// The tensors are in the order of their data.
const GgufTensor& stored_form(const Tensor& tensor, const GgufModel& gguf) {
  std::vector<Extent> reads;
  tensor.list_reads(tensor.whole().with_rows(0, 1), reads);
  const auto holds_start = [&](const GgufTensor& stored) {
    return !reads.empty() && stored.data.input == reads.front().input &&
           reads.front().offset_bytes < stored.data.end_bytes();
  };
  const auto found = std::ranges::find_if(gguf.tensors, holds_start);
  return found == gguf.tensors.end() ? gguf.tensors.front() : *found;
}

// llama.cpp adds, multiplies or convolves by these, which its CPU code does only in F32.
bool needs_f32(const GgufTensor& stored) {
  const bool is_vector = stored.shape.empty() || element_count(stored.shape) == stored.shape.back();
  return stored.codec->decode != nullptr && !stored.name.starts_with("cls.") &&
         (is_vector || contains(stored.name, "ssm_conv1d"));
}

}  // namespace

void check_tensor_types(const GgufModel& gguf, const GgufModel* source, Verdict& verdict) {
  if (is_spine(gguf.metadata)) return;
  for (const GgufTensor& stored : gguf.tensors) {
    const auto is_alike = [&](const GgufTensor& given) {
      return given.name == stored.name && *given.codec == *stored.codec;
    };
    if (!needs_f32(stored) || *stored.codec == kF32 ||
        (source != nullptr && std::ranges::any_of(source->tensors, is_alike))) {
      continue;
    }
    verdict.problems.push_back(
        tensor_problem(ProblemKind::kDiffers, stored.data.input->path, stored.name,
                       fmt::format("is {}, and llama.cpp needs F32", stored.codec->name)));
  }
}

Model planned_model(const Plan& plan, std::span<const PlannedFile> files) {
  const Tensor& header = *plan.sections_of(files.front()).front().tensor;
  std::vector<uint8_t> bytes(header.columns());
  const MappedSource source;
  ReadContext context{source};
  header.read(header.whole(), kRawBytes, context, bytes);
  Model model{read_gguf_keys(bytes, plan.source.folder())};
  for (const PlannedFile& file : files) {
    for (const Section& section : plan.sections_of(file)) {
      if (section.is_tensor) model.tensors.push_back({section.name, section.tensor});
    }
  }
  return model;
}

void compare_gguf(const GgufModel& gguf, Model expected, const Scope& scope,
                  const VerifyOptions& options, Verdict& verdict) {
  Model model{gguf.metadata};
  const bool lacks_experts = is_spine(gguf.metadata);
  for (const GgufTensor& tensor : gguf.tensors) {
    if (lacks_experts && is_virtual(tensor.name)) continue;
    model.tensors.push_back({tensor.name, stored_tensor(tensor.name, *tensor.codec, tensor.shape,
                                                        tensor.data, Checks::kNone)});
  }
  if (cancel_same_ramp(model, expected)) {
    verdict.warnings.push_back(gguf.metadata.origin() +
                               ": has the source's YaRN ramp in keys that llama.cpp ignores; for "
                               "llama.cpp, convert the model with this kconv");
  }
  warn_of_keys_for_llama_cpp(model, expected, verdict);
  compare_keys(model.metadata, expected.metadata, KeysOf::kGguf, scope.choices, verdict);
  report_unapplied_scales(model, expected, verdict);
  normalize_weights(model);
  normalize_weights(expected);

  std::map<std::string_view, TensorPtr> unmatched;
  for (const NamedTensor& named : expected.tensors) unmatched.emplace(named.name, named.tensor);
  // Some converters store a tied head.
  if (const TensorPtr embedding = expected.find("token_embd.weight");
      embedding && model.find("output.weight")) {
    unmatched.emplace("output.weight", embedding);
  }
  std::vector<TensorPair> pairs;
  std::map<std::string_view, size_t> unjudged;  // by what they are
  for (const auto& [name, tensor] : model.tensors) {
    const GgufTensor& stored = stored_form(*tensor, gguf);
    const std::string& path = stored.data.input->path;
    const auto counterpart = unmatched.extract(name);
    if (counterpart.empty() && is_for_prediction(model, name)) {
      ++unjudged["tensors for multi-token prediction"];
    } else if (counterpart.empty() && is_activation_scale(name)) {
      ++unjudged["scales of activations"];
    } else if (counterpart.empty()) {
      verdict.problems.push_back(stray_tensor(path, name));
    } else if (differs_only_in_inner_ones(*tensor, *counterpart.mapped())) {
      verdict.problems.push_back(tensor_problem(
          ProblemKind::kDiffers, path, name,
          fmt::format("has the shape {}, which llama.cpp refuses", to_string(tensor->shape()))));
    } else if (name.starts_with("rope_") && !has_same_divisors(*tensor, *counterpart.mapped())) {
      verdict.problems.push_back(tensor_problem(ProblemKind::kDiffers, path, name,
                                                "does not give the source's frequencies"));
    } else if (scope.covers(name)) {
      pairs.push_back({name, path, tensor, counterpart.mapped(),
                       Tolerance::of(*stored.codec, *counterpart.mapped())});
    }
  }
  // A model that pools its states does not use its head.
  if (expected.metadata.count(expected.key("pooling_type"), 0) != 0) {
    unmatched.erase("output.weight");
  }
  for (const auto& [name, tensor] : unmatched) {
    verdict.problems.push_back(missing_tensor(gguf.metadata.origin(), name));
  }
  for (const auto& [what, count] : unjudged) {
    verdict.warnings.push_back(
        fmt::format("{}: its {} {} were not compared", gguf.metadata.origin(), count, what));
  }
  compare_values(std::move(pairs), options, verdict);
}

}  // namespace kconv
