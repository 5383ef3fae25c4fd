#include "convert/stages/quantize.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "convert/models/activations.h"
#include "convert/models/gguf_model.h"
#include "convert/models/labels.h"
#include "convert/models/llama_cpp_limits.h"
#include "convert/models/pooling.h"
#include "convert/recipes/calibration.h"
#include "convert/recipes/forecaster.h"
#include "convert/recipes/head_importance.h"
#include "convert/recipes/kept_scales.h"
#include "convert/recipes/pruning.h"
#include "convert/recipes/ternary.h"
#include "convert/tiny_weights.h"
#include "formats/io/path.h"
#include "formats/vocabulary/pre_tokenizers.h"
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
  if (options.has_labels && plan.source.gguf == nullptr) {
    plan.options.emplace_back("labels", "true");
  }
  if (!options.compensates) plan.options.emplace_back("no-covariance", "true");
  if (types.experts) {
    plan.options.emplace_back("experts",
                              types.experts->routed ? type(types.experts->routed) : "native");
    plan.options.emplace_back("experts-decides-rest", flag(types.experts->decides_rest));
  }
  options.splits.add_options(plan);
  for (const TypeRule& rule : types.rules) plan.options.emplace_back("tensor-type", rule.text());
  options.edits.add_options(plan.options);
}

std::string name_for(const Checkpoint& source, const QuantizeOptions& options) {
  if (!options.name.empty()) return options.name;
  const std::string name = options.has_labels ? model_name_of(source.own_folder()) : "";
  return name.empty() ? source.config()["model_type"].text() : name;
}

// Pruning renumbers tensors, and these keys would go on naming the old ones.
void refuse_pruning_listed_tensors(const GgufMetadata& metadata) {
  for (const std::string_view key : {"prism.hadamard.weight_names", "general.tensor_extra.name"}) {
    if (!metadata.has(key)) continue;
    fail_input("{}: key \"{}\" lists tensors by their layers; leave out --prune-layers",
               metadata.origin(), key);
  }
}

void check_compatibility(const std::vector<std::string>& causes, bool allows_incompatible,
                         Model& model) {
  for (const std::string& cause : causes) {
    if (!allows_incompatible) {
      fail_input(
          "{}: {}; run the checkpoint itself with krun, or add --allow-incompatible for a GGUF "
          "that only krun runs right",
          model.metadata.origin(), cause);
    }
    model.notes.push_back(cause + "; only krun runs this file right");
  }
}

// `may_change` if another type than the section's may yet be chosen.
void refuse_requantizing(const Section& section, bool may_change) {
  const Codec& stored = section.tensor->exact_codec();
  if (stored.is_float() || (stored == *section.codec && !may_change)) return;
  fail_usage(
      "{} is {} already, and {}; start from the original weights, which gives a better model, or "
      "add --allow-requantize",
      section.tensor->origin(0), stored.name,
      may_change ? "a target may change that"
                 : fmt::format("is to become {}", section.codec->name));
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

class Quantizer {
 public:
  // `model` has all its keys but those that the options add.
  Quantizer(Model model, PlanSource source, const std::string& path, QuantizeOptions options)
      : model_(std::move(model)),
        gguf_(source.gguf),
        options_(std::move(options)),
        name_(model_.metadata.string("general.name", "")),
        layers_(model_.metadata.count(model_.key("block_count"), 0)),
        plan_{.stage = "quantize",
              .source = std::move(source),
              .artifact = named_path(path),
              .measures_error = true} {}

  Plan run() {
    prepare_model();
    if (gguf_ == nullptr && options_.has_labels) {
      describe_activations(*plan_.source.checkpoint, model_.tensors, model_.metadata);
    }
    Recipe recipe = choose();
    if (gguf_ != nullptr && !options_.allows_requantizing) check_requantizing(recipe);
    std::optional<Forecaster> forecaster;
    if (options_.target || options_.makes_forecast) forecaster.emplace(sample(recipe));
    if (forecaster && options_.target) {
      std::ranges::move(
          fit_to_target(*options_.target, model_, recipe, *forecaster, sizer(), plan_),
          std::back_inserter(options_.types.rules));
      recipe = choose();
    }
    label(recipe);
    plan_.rounds_to_zero = options_.types.mix->base != nullptr || options_.target ||
                           (options_.types.experts && options_.types.experts->routed != nullptr);
    record_options(options_, name_, plan_);
    plan_.dropped = model_.dropped;
    plan_.notes.insert(plan_.notes.end(), recipe.notes.begin(), recipe.notes.end());
    plan_.notes.insert(plan_.notes.end(), model_.notes.begin(), model_.notes.end());

    std::vector<Section> sections = sections_of(recipe);
    add_statistics(sections, recipe);
    if (std::optional<std::string> warning = ternary_warning(sections)) {
      plan_.warnings.push_back(std::move(*warning));
    }
    if (forecaster) add_forecast(*forecaster, sections);
    const SplitLayout layout = layout_of(sections, plan_.notes);
    add_gguf_files(plan_, std::move(model_.metadata), std::move(sections), layout);
    warn_of_tiny_weights(plan_);
    return std::move(plan_);
  }

 private:
  bool keeps_label() const { return gguf_ != nullptr && options_.types.mix->base == nullptr; }

  void prepare_model() {
    if (options_.imatrix != nullptr) {
      plan_.source.imatrix = options_.imatrix->input.get();
      describe_imatrix(*options_.imatrix, model_.metadata);
    }
    // An edit that adds a key must leave it last, as "kconv edit" would.
    if (!keeps_label()) model_.metadata.set_u32(kFileTypeKey, options_.types.mix->file_type);
    const std::vector<NamedTensor> unpruned = model_.tensors;
    places_ = prune_layers(model_, options_.pruned_layers);
    for (const size_t place : places_) entry_names_.push_back(unpruned[place].name);
    options_.edits.apply(model_.metadata);
    if (gguf_ == nullptr) {
      check_compatibility(exceeded_limits(model_), options_.allows_incompatible, model_);
    }
    if (options_.imatrix == nullptr) return;
    check_same_model(*options_.imatrix, entry_names_);
    statistics_.emplace(*options_.imatrix, options_.compensates,
                        model_.find("output.weight") == nullptr, options_.planning);
  }

  Recipe choose() const {
    return choose_types(model_, options_.types,
                        {.layers = layers_,
                         .is_from_gguf = gguf_ != nullptr,
                         .is_calibrated = options_.imatrix != nullptr,
                         .counts_in_file_order = options_.keeps_splits});
  }

  void label(const Recipe& recipe) {
    if (options_.edits.touches(kFileTypeKey) || !model_.metadata.has(kFileTypeKey)) return;
    if (keeps_label() && !recipe.changes_commonest_type) return;
    model_.metadata.set_u32(kFileTypeKey, recipe.file_type);
  }

  std::vector<Section> sections_of(const Recipe& recipe) const {
    std::vector<Section> sections;
    for (size_t i = 0; i < model_.tensors.size(); ++i) {
      const TypeChoice& choice = recipe.choices[i];
      sections.push_back({.name = model_.tensors[i].name,
                          .tensor = model_.tensors[i].tensor,
                          .codec = choice.type,
                          .fallback_from = choice.fallback_from,
                          .has_choice = choice.source != TypeChoice::Source::kFixed});
    }
    return sections;
  }

  void check_requantizing(const Recipe& recipe) const {
    const std::vector<Section> sections = sections_of(recipe);
    for (size_t i = 0; i < sections.size(); ++i) {
      refuse_requantizing(sections[i],
                          options_.target && recipe.choices[i].source == TypeChoice::Source::kMix);
    }
  }

  SplitLayout layout_of(std::span<const Section> sections, std::vector<std::string>& notes) const {
    return options_.keeps_splits
               ? same_splits(*gguf_, places_)
               : choose_splits(sections, options_.splits, &model_.metadata, notes);
  }

  Forecaster::Sizer sizer() const {
    return [this](std::span<const Section> sections) {
      std::vector<std::string> notes;
      return gguf_files_bytes(model_.metadata, sections, layout_of(sections, notes));
    };
  }

  // Without a target, the frontier shows what any choice of types could do.
  Forecaster sample(const Recipe& recipe) {
    const std::vector<Section> sections = sections_of(recipe);
    std::vector<bool> is_free;
    for (size_t i = 0; i < sections.size(); ++i) {
      is_free.push_back(options_.target ? recipe.choices[i].source == TypeChoice::Source::kMix
                                        : sections[i].has_choice);
    }
    return {{model_, sections, entry_names_, std::move(is_free),
             statistics_ ? &*statistics_ : nullptr, options_.has_flat_head},
            options_.planning};
  }

  void add_statistics(std::span<Section> sections, const Recipe& recipe) {
    const ImportanceNeeds needs(sections, recipe, *options_.types.mix);
    if (statistics_) {
      calibrate(sections, entry_names_, *statistics_, needs, plan_);
    } else if (std::string complaint = needs.complaint(sections); !complaint.empty()) {
      if (!needs.firm.empty() && !options_.is_for_sizes) {
        fail_usage("{}: {}", plan_.artifact, complaint);
      }
      plan_.warnings.push_back(std::move(complaint));
    }
    if (!options_.has_flat_head) estimate_head_importance(sections);
  }

  void add_forecast(const Forecaster& forecaster, std::span<const Section> sections) {
    Forecast forecast = forecaster.forecast(sections, sizer());
    if (options_.target) forecast.target_bytes = options_.target->bytes_for(model_);
    if (options_.target && forecast.basis != Forecast::Basis::kProbes) {
      plan_.notes.push_back(fmt::format(
          "types were chosen {}; an importance matrix from \"krun imatrix --covariance\" gives a "
          "better model of the same size",
          statistics_ ? "with typical sensitivities, since none were measured"
                      : "without calibration, from the weights and their roles alone"));
    }
    plan_.forecast = std::make_shared<Forecast>(std::move(forecast));
  }

  Model model_;
  const GgufModel* gguf_;
  QuantizeOptions options_;
  std::string name_;
  uint64_t layers_;  // before any were pruned
  Plan plan_;
  std::vector<size_t> places_;  // of each tensor among the source's
  std::vector<std::string> entry_names_;
  std::optional<Statistics> statistics_;
};

// Empty if kconv does not recognise it.
std::string own_pre_tokenizer(const Checkpoint& source, uint64_t token_count) {
  try {
    return read_vocabulary(source, token_count).pre_tokenizer;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
    return "";
  }
}

void warn_of_other_split(std::string_view own, const QuantizeOptions& options, Plan& plan) {
  const PreTokenizer* known = find_pre_tokenizer(own);
  const PreTokenizer* wanted = find_pre_tokenizer(options.pre_tokenizer);
  if (options.pre_tokenizer.empty() || own == options.pre_tokenizer ||
      (wanted != nullptr && known != nullptr && wanted->patterns == known->patterns)) {
    return;
  }
  plan.doubt = "kconv cannot tell that --pre-tokenizer splits text as the source does";
  if (wanted == nullptr) {
    plan.warnings.push_back(
        fmt::format("--pre-tokenizer {} is not a name that kconv knows, and only a llama.cpp that "
                    "does will load the file",
                    options.pre_tokenizer));
  }
  if (wanted == nullptr || known == nullptr || own == "default") return;
  plan.warnings.push_back(fmt::format(
      "--pre-tokenizer {} splits text otherwise than the source's {}", options.pre_tokenizer, own));
}

}  // namespace

Plan plan_quantize(const Weights& weights, const std::string& path,
                   const QuantizeOptions& options) {
  const Checkpoint& source = weights.checkpoint();
  if (options.keeps_splits) {
    fail_usage("--keep-split: {} is not a GGUF; use --split-max-size instead", source.folder());
  }
  if (options.types.uses_mixes_of_0_1 && !weights.repacks_as_0_1()) {
    return plan_quantize(Weights(source, true), path, options);
  }
  Model model = build_model(weights, options.unsplits_mla);
  check_compatibility(model.incompatibilities, options.allows_incompatible, model);
  bool is_incompatible = !model.incompatibilities.empty();
  model.metadata.set_string("general.type", "model");
  model.metadata.set_string("general.name", name_for(source, options));
  if (options.has_labels) write_labels(source, model.metadata);
  model.metadata.set_u32(kFileTypeKey, options.types.mix->file_type);
  model.metadata.set_u32(kVersionKey, kQuantizationVersion);
  Vocabulary vocabulary =
      read_vocabulary(source, model.find("token_embd.weight")->rows(), options.pre_tokenizer);
  for (const std::string& cause : apply_text_settings(source, model, vocabulary)) {
    if (!options.allows_incompatible && options.has_labels) {
      fail_input("{}; add --allow-incompatible if the program that calls the model will see to it",
                 cause);
    }
    model.notes.push_back(cause);
    is_incompatible = true;
  }
  if (options.has_labels) {
    define_template_tokens(source, vocabulary);
    set_name(name_for(source, options), vocabulary, model);
  }
  write_vocabulary(vocabulary, model.metadata);
  for (const std::vector<std::string>* notes :
       {&weights.notes(), &std::as_const(vocabulary).notes}) {
    model.notes.insert(model.notes.end(), notes->begin(), notes->end());
  }
  split_off_kept_scales(model, options.types, options.pruned_layers, options.imatrix != nullptr);
  Plan plan = Quantizer(std::move(model), {.checkpoint = &source}, path, options).run();
  if (is_incompatible) plan.doubt = "llama.cpp does not run the output as the source runs";
  if (!options.pre_tokenizer.empty()) {
    warn_of_other_split(own_pre_tokenizer(source, vocabulary.tokens.size()), options, plan);
  }
  return plan;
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
  if (!options.pruned_layers.empty()) refuse_pruning_listed_tensors(source.metadata);
  Model model = model_of(source, Checks::kFloatsAndBlocks);
  if (!options.name.empty()) rename_model(options.name, model);
  if (!options.pre_tokenizer.empty()) {
    model.metadata.set_string("tokenizer.ggml.pre", options.pre_tokenizer);
  }
  model.metadata.set_u32(kVersionKey, kQuantizationVersion);
  Plan plan = Quantizer(std::move(model), {.gguf = &source}, path, options).run();
  warn_of_other_split(source.metadata.string("tokenizer.ggml.pre", ""), options, plan);
  return plan;
}

}  // namespace kconv
