#include "convert/stages/quantize.h"

#include <algorithm>

#include "convert/models/gguf_model.h"
#include "convert/recipes/calibration.h"
#include "convert/recipes/head_importance.h"
#include "convert/recipes/pruning.h"
#include "convert/recipes/ternary.h"
#include "convert/tensor_scales.h"
#include "formats/io/path.h"
#include "formats/vocabulary/vocabulary.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::string_view kFileTypeKey = "general.file_type";
constexpr std::string_view kVersionKey = "general.quantization_version";
constexpr uint32_t kQuantizationVersion = 2;

void record_options(const QuantizeOptions& options, std::string_view name, Plan& plan) {
  const TypeOptions& types = options.types;
  const auto flag = [](bool is_set) { return is_set ? "true" : "false"; };
  const auto type = [](const Codec* codec) { return std::string(codec ? codec->name : ""); };
  std::string pruned;
  for (const uint64_t layer : options.pruned_layers) {
    pruned += fmt::format("{}{}", pruned.empty() ? "" : ",", layer);
  }
  plan.options = {{"type", std::string(types.mix->name)},
                  {"pure", flag(types.is_pure)},
                  {"output-tensor-type", type(types.output_type)},
                  {"token-embedding-type", type(types.embedding_type)},
                  {"leave-output-tensor", flag(types.leaves_output)},
                  {"imatrix", options.imatrix != nullptr ? options.imatrix->input->name : ""},
                  {"flat-head", flag(options.has_flat_head)},
                  {"prune-layers", pruned},
                  {"keep-split", flag(options.keeps_splits)},
                  {"name", std::string(name)},
                  {"pre-tokenizer", options.pre_tokenizer}};
  if (options.unsplits_mla) plan.options.emplace_back("unsplit-mla", "true");
  options.splits.add_options(plan);
  for (const TypeRule& rule : types.rules) plan.options.emplace_back("tensor-type", rule.text());
  options.edits.add_options(plan.options);
}

void refuse_requantizing(std::span<const Section> sections) {
  for (const Section& section : sections) {
    const Codec& stored = section.tensor->exact_codec();
    if (stored == *section.codec || stored.is_float()) continue;
    fail_usage(
        "{} is {} already, and is to become {}; start from the original weights, which gives a "
        "better model, or add --allow-requantize",
        section.tensor->origin(0), stored.name, section.codec->name);
  }
}

// `places` has each section's place among the source's tensors.
SplitLayout same_splits(const GgufModel& source, std::span<const size_t> places) {
  SplitLayout layout{{}, true};
  for (uint32_t split = 0; split <= source.inputs.size(); ++split) {
    layout.starts.push_back(std::ranges::count_if(
        places, [&](size_t place) { return source.tensors[place].data.input->index < split; }));
  }
  return layout;
}

// `model` has all its keys but those that the options add.
Plan plan_model(Model model, PlanSource source, const std::string& path,
                const QuantizeOptions& options) {
  const Mix& mix = *options.types.mix;
  const GgufModel* gguf = source.gguf;
  Plan plan{.stage = "quantize",
            .source = std::move(source),
            .artifact = named_path(path),
            .measures_error = true};
  record_options(options, model.metadata.string("general.name", ""), plan);
  if (options.imatrix != nullptr) {
    plan.source.imatrix = options.imatrix->input.get();
    describe_imatrix(*options.imatrix, model.metadata);
  }
  // An edit that adds a key must leave it last, as "kconv edit" would.
  const bool keeps_label = gguf != nullptr && mix.base == nullptr;
  if (!keeps_label) model.metadata.set_u32(kFileTypeKey, mix.file_type);

  const uint64_t layers = model.metadata.count(model.key("block_count"), 0);
  const std::vector<NamedTensor> unpruned = model.tensors;
  const std::vector<size_t> places = prune_layers(model, options.pruned_layers);
  options.edits.apply(model.metadata);
  const Recipe recipe = choose_types(model, options.types,
                                     {.layers = layers,
                                      .is_from_gguf = gguf != nullptr,
                                      .is_calibrated = options.imatrix != nullptr,
                                      .counts_in_file_order = options.keeps_splits});
  if (!keeps_label && !options.edits.touches(kFileTypeKey)) {
    model.metadata.set_u32(kFileTypeKey, recipe.file_type);
  }
  plan.dropped = model.dropped;
  plan.notes = recipe.notes;
  plan.notes.insert(plan.notes.end(), model.notes.begin(), model.notes.end());

  std::vector<Section> sections;
  std::vector<std::string> entry_names;
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    sections.push_back({.name = model.tensors[i].name,
                        .tensor = model.tensors[i].tensor,
                        .codec = recipe.choices[i].type,
                        .fallback_from = recipe.choices[i].fallback_from});
    entry_names.push_back(unpruned[places[i]].name);
  }
  if (gguf != nullptr && !options.allows_requantizing) refuse_requantizing(sections);
  if (options.imatrix != nullptr) {
    calibrate(sections, entry_names, *options.imatrix, mix, plan);
  } else if (std::string want = want_of_imatrix(sections, mix); !want.empty()) {
    if (!options.is_for_sizes) fail_usage("{}: {}", plan.artifact, want);
    plan.warnings.push_back(std::move(want));
  }
  if (!options.has_flat_head) estimate_head_importance(sections);
  if (std::optional<std::string> warning = ternary_warning(sections)) {
    plan.warnings.push_back(std::move(*warning));
  }

  const SplitLayout layout =
      options.keeps_splits ? same_splits(*gguf, places)
                           : choose_splits(sections, options.splits, &model.metadata, plan.notes);
  add_gguf_files(plan, std::move(model.metadata), std::move(sections), layout);
  return plan;
}

}  // namespace

Plan plan_quantize(const Weights& weights, const std::string& path,
                   const QuantizeOptions& options) {
  const Checkpoint& source = weights.checkpoint();
  if (options.keeps_splits) {
    fail_usage("--keep-split: {} is not a GGUF; use --split-max-size instead", source.folder());
  }
  Model model = build_model(weights, options.unsplits_mla);
  model.metadata.set_string("general.type", "model");
  // Never the folder's name, which would make the bytes depend on where the source lies.
  model.metadata.set_string(
      "general.name", options.name.empty() ? source.config()["model_type"].text() : options.name);
  model.metadata.set_u32(kFileTypeKey, options.types.mix->file_type);
  model.metadata.set_u32(kVersionKey, kQuantizationVersion);
  const Vocabulary vocabulary =
      read_vocabulary(source, model.find("token_embd.weight")->rows(), options.pre_tokenizer);
  write_vocabulary(vocabulary, model.metadata);
  for (const std::vector<std::string>* notes : {&weights.notes(), &vocabulary.notes}) {
    model.notes.insert(model.notes.end(), notes->begin(), notes->end());
  }
  if (options.types.mix->base == nullptr) split_off_scales(model);
  return plan_model(std::move(model), {.checkpoint = &source}, path, options);
}

Plan plan_quantize(const GgufModel& source, const std::string& path,
                   const QuantizeOptions& options) {
  if (is_imatrix(source.metadata)) {
    fail_input("{}: is an importance matrix, not a model; give it after --imatrix",
               source.metadata.origin());
  }
  if (options.unsplits_mla) {
    fail_usage(
        "--unsplit-mla: {} is a GGUF, whose layout stays as it is; convert the checkpoint instead",
        source.metadata.origin());
  }
  Model model = model_of(source, Checks::kFloatsAndBlocks);
  if (!options.name.empty()) model.metadata.set_string("general.name", options.name);
  if (!options.pre_tokenizer.empty()) {
    model.metadata.set_string("tokenizer.ggml.pre", options.pre_tokenizer);
  }
  model.metadata.set_u32(kVersionKey, kQuantizationVersion);
  return plan_model(std::move(model), {.gguf = &source}, path, options);
}

}  // namespace kconv
