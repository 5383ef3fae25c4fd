#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <map>

#include "convert/models/gguf_model.h"
#include "convert/recipes/roles.h"
#include "verify/meaning.h"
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

void normalize_weights(Model& model) {
  std::vector<NamedTensor> scales;
  std::ranges::copy_if(model.tensors, std::back_inserter(scales), is_activation_scale,
                       &NamedTensor::name);
  std::erase_if(model.tensors,
                [](const NamedTensor& named) { return is_activation_scale(named.name); });
  normalize_tensors(model);
  model.tensors.insert(model.tensors.end(), scales.begin(), scales.end());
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

}  // namespace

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
  compare_keys(gguf.metadata, expected.metadata, KeysOf::kGguf, scope.choices, verdict);
  Model model{gguf.metadata};
  const bool lacks_experts = is_spine(gguf.metadata);
  for (const GgufTensor& tensor : gguf.tensors) {
    if (lacks_experts && is_virtual(tensor.name)) continue;
    model.tensors.push_back({tensor.name, stored_tensor(tensor.name, *tensor.codec, tensor.shape,
                                                        tensor.data, Checks::kNone)});
  }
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
