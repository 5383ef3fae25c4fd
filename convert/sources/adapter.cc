#include "convert/sources/adapter.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>

#include "convert/graph/folded.h"
#include "convert/graph/leaves.h"
#include "convert/graph/transforms.h"
#include "convert/sources/conv1d.h"
#include "convert/sources/lora_config.h"
#include "convert/sources/peft_names.h"
#include "convert/sources/settings_keys.h"
#include "convert/text.h"
#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr const char* kHeadWeight = "lm_head.weight";

// The model types that tie a head of another name to an embedding of a usual one.
constexpr std::string_view kTypesWithOtherHeads =
    "bert bert-generation big_bird biogpt blip_text_model camembert data2vec-text electra ernie "
    "git megatron-bert roberta roberta-prelayernorm roc_bert roformer trocr whisper xlm-roberta "
    "xlm-roberta-xl xmod";

// Their embedding ends in a norm, and peft adds to what comes out of that.
constexpr std::string_view kTypesWithNormedEmbeddings =
    "inkling2 inkling2_loop inkling2_loop_text inkling2_text inkling_mm_model inkling_text "
    "muse_glimmer muse_glimmer_text muse_spark muse_spark_text";

// transformers 5 holds a layer's experts in these parameters. Most checkpoints store them as
// numbered modules, in either of two spellings.
struct ExpertParameter {
  std::string_view name;
  size_t matrices_per_expert;
  std::array<std::array<std::string_view, 2>, 2> spellings;
};

// From the innermost of peft's wrappers to the outermost.
constexpr std::array kExpertParameters{
    ExpertParameter{"gate_up_proj", 2, {{{"gate_proj", "up_proj"}, {"w1", "w3"}}}},
    ExpertParameter{"down_proj", 1, {{{"down_proj"}, {"w2"}}}}};

// One of those in the base model.
struct ExpertStack {
  std::string name;
  std::vector<Weight*> weights;  // the stack itself, or else its matrices in order
  Shape shape;
};

// What an adapter adds to a matrix.
struct LowRankUpdate {
  LowRankUpdate(const TensorPtr& a, const TensorPtr& b, bool is_transposed)
      : left(is_transposed ? transpose(a) : b), right(is_transposed ? transpose(b) : a) {}

  TensorPtr left;
  TensorPtr right;
};

[[noreturn]] void refuse_adapter_part(const Weight& part, std::string_view cause) {
  fail_input("{} {}; use the base and the {} that belong to this LoRA adapter, or merge it in peft",
             origin_of(part.stored->name, part.stored->data), cause, kAdapterConfigName);
}

bool has_floats(const Weight& weight, size_t dimensions) {
  return weight.is_numeric() && weight.shape().size() == dimensions &&
         element_count(weight.shape()) != 0;
}

bool is_head(const std::string& name) { return name.ends_with(kHeadWeight); }

bool is_token_embedding(const std::string& name) {
  const std::string module = stem_of(name, ".weight");
  return is_among(module.substr(module.rfind('.') + 1), "embed_tokens wte word_embeddings");
}

bool ties_embeddings(const Json& config) {
  return config["tie_word_embeddings"].boolean().value_or(true);
}

bool is_encoder_decoder(const Json& config) {
  return config["is_encoder_decoder"].boolean().value_or(false);
}

// Phi-4-multimodal, for one, has LoRA layers that its own code switches on and off.
bool has_lora_of_its_own(const Json& config) {
  return !config["auto_map"].is_null() &&
         std::ranges::any_of(config.keys(), [](const std::string& key) {
           return contains(key, "lora") && !contains(key, "_lora_rank");
         });
}

void refuse_adapter_without_config(const Checkpoint& checkpoint, std::span<const Weight> weights) {
  const bool allows_lora = has_lora_of_its_own(checkpoint.config());
  for (const Weight& weight : weights) {
    const bool is_suspect =
        contains(weight.name, ".lora_") || contains(weight.name, ".base_layer.");
    if (weight.stored->data.input != checkpoint.adapter()) {
      if (!is_suspect || allows_lora) continue;
      if (const PeftName name(weight.name); !name.is_lora() && !name.is_wrapped) continue;
    }
    fail_input(
        "{} belongs to an adapter such as LoRA, which cannot be merged without its {}; put that "
        "file beside it, or remove an adapter that is merged already",
        origin_of(weight.stored->name, weight.stored->data), kAdapterConfigName);
  }
}

class AdapterMerger {
 public:
  AdapterMerger(const Checkpoint& checkpoint, std::vector<DroppedTensors>& dropped)
      : checkpoint_(checkpoint),
        config_(checkpoint.companion_json(kAdapterConfigName),
                checkpoint.companion(kAdapterConfigName)->path),
        dropped_(dropped) {}

  std::vector<Weight> merge(std::vector<Weight> stored) {
    for (Weight& weight : stored) sort_in(std::move(weight));
    if (modules_.empty()) {
      fail_input(
          "{}: describes an adapter, but no LoRA tensors are there; download {}, or delete this "
          "file if the adapter is merged already",
          config_.origin(), kAdapterName);
    }
    if (adapter_names_.size() > 1) {
      fail_input("{}: holds the LoRA adapters \"{}\" and \"{}\"; save the model with only one",
                 checkpoint_.folder(), *adapter_names_.begin(), *adapter_names_.rbegin());
    }
    restore_embedding();
    for (const bool is_own_copy : {false, true}) {
      if (is_own_copy) untie_head();
      for (const auto& [name, weight] : saved_) {
        if (config_.saves(stem_of(name, ".weight")) == is_own_copy) replace(name, weight);
      }
    }
    refuse_old_vocabulary();
    for (auto& [module, parts] : modules_) apply(module, parts);
    std::vector<Weight> merged;
    merged.reserve(base_.size());
    for (auto& [name, weight] : base_) {
      weight.name = name;
      merged.push_back(std::move(weight));
    }
    return merged;
  }

  size_t module_count() const { return modules_.size(); }

 private:
  using ByName = std::map<std::string, Weight>;

  void sort_in(Weight weight) {
    const PeftName name(weight.name);
    const bool is_in_file = weight.stored->data.input == checkpoint_.adapter();
    const bool is_trained = name.is_lora() || name.marker == "modules_to_save";
    if (is_trained && !is_in_file && checkpoint_.adapter() != nullptr) {
      count_dropped(dropped_, "an adapter that the adapter's own file replaces");
      return;
    }
    // Older versions of peft saved a trained embedding or head with both halves of its wrapper too.
    if (is_in_file && !name.is_lora() && !name.marker.empty() &&
        checkpoint_.find(std::string(kPeftWrapper) + name.plain) != nullptr) {
      count_dropped(dropped_, "copies in the adapter that peft does not use");
      return;
    }
    if (contains(weight.name, ".lora_velora_embed")) {
      count_dropped(dropped_, "VeLoRA's projections, which only training uses");
      return;
    }
    weight.is_adapted = is_trained || is_in_file;
    if (!name.adapter.empty()) adapter_names_.insert(name.adapter);
    ByName& place = name.is_lora()             ? modules_[name.plain]
                    : is_trained || is_in_file ? saved_
                                               : base_;
    const std::string key = name.is_lora()
                                ? name.nesting + name.marker + (name.is_lora_bias ? ".bias" : "")
                                : name.plain;
    if (!place.emplace(key, weight).second && adapter_names_.size() < 2) {
      refuse_adapter_part(weight, "is there under two names");
    }
  }

  ByName::iterator find_base(const std::string& name) {
    for (const std::string& spelling : stored_names(name)) {
      if (const auto found = base_.find(spelling); found != base_.end()) return found;
    }
    return base_.end();
  }

  bool changes(const std::string& weight_name) {
    const auto target = base_.find(weight_name);
    const auto is_target = [&](const std::string& name) {
      return name == weight_name || (target != base_.end() && find_base(name) == target);
    };
    return std::ranges::any_of(
               modules_, [&](const auto& entry) { return is_target(entry.first + ".weight"); }) ||
           std::ranges::any_of(saved_, [&](const auto& entry) {
             return config_.saves(stem_of(entry.first, ".weight")) && is_target(entry.first);
           });
  }

  // peft ignores the flag unless the adapter has the head, or an embedding of the usual name.
  bool keeps_tie(const std::string& embedding) {
    return config_.flag("ensure_weight_tying") &&
           (embedding.ends_with("embed_tokens.weight") || changes(kHeadWeight) ||
            saved_.contains(kHeadWeight));
  }

  // A checkpoint may store a tied pair as its head alone.
  void restore_embedding() {
    const Json& config = checkpoint_.config();
    const bool is_gpt2 = config["model_type"].text() == "gpt2";
    const std::string name = is_gpt2 ? "transformer.wte.weight" : "model.embed_tokens.weight";
    if (!config["tie_word_embeddings"].boolean().value_or(is_gpt2) ||
        !base_.contains(kHeadWeight) ||
        std::ranges::any_of(base_, is_token_embedding, &ByName::value_type::first)) {
      return;
    }
    const bool is_named = changes(name) || saved_.contains(name);
    if (!is_named && !(changes(kHeadWeight) && (is_gpt2 || base_.contains("model.norm.weight")))) {
      return;
    }
    base_.emplace(name, base_.at(kHeadWeight));
    if (keeps_tie(name)) base_.erase(kHeadWeight);
  }

  // Where the embedding cannot be told by its name, any matrix with a row for each token may be it.
  void refuse_change_to_tied_matrix() {
    const ModelConfig config(checkpoint_.config(), checkpoint_.folder());
    for (const auto& [name, weight] : base_) {
      const bool has_token_rows =
          has_floats(weight, 2) && config["vocab_size"].count() == weight.shape()[0];
      if ((name == kHeadWeight || has_token_rows) && changes(name)) {
        refuse_adapter_part(weight,
                            "is adapted, and may stand for both the embedding and the head");
      }
    }
  }

  bool has_class(std::string_view ending) const {
    return std::ranges::any_of(checkpoint_.config()["architectures"].items(),
                               [&](const Json& name) { return name.text().ends_with(ending); });
  }

  // The base may have been saved from a class without a head, and trained in one that has it.
  bool runs_in(std::string_view ending) const {
    return has_class(ending) || config_.base_class().ends_with(ending);
  }

  // The base then stores one, under whatever name.
  bool has_untied_head() const {
    const Json& config = checkpoint_.config();
    return config["tie_word_embeddings"].boolean() == false && !ties_text_model(config) &&
           (has_class("ForCausalLM") || has_class("ForConditionalGeneration"));
  }

  // An adapter on the embedding does not act on a head that is tied to it, nor the other way round.
  void untie_head() {
    const auto embedding =
        std::ranges::find_if(base_, is_token_embedding, &ByName::value_type::first);
    const Json& config = checkpoint_.config();
    if (!ties_embeddings(config) &&
        !(config["decoder"].is_object() && ties_embeddings(config["decoder"])) &&
        (!ties_text_model(config) || saved_.contains(kHeadWeight))) {
      return;
    }
    if (embedding == base_.end()) {
      refuse_change_to_tied_matrix();
      return;
    }
    const bool changes_head = changes(kHeadWeight);
    const bool changes_embedding = changes(embedding->first);
    if (changes_head != changes_embedding && keeps_tie(embedding->first)) {
      // The head then follows the embedding, which a stale copy of it would not.
      if (changes_embedding && (saved_.contains(kHeadWeight) || !base_.contains(kHeadWeight))) {
        return;
      }
      config_.refuse("ensure_weight_tying");
    }
    const bool stores_head = std::ranges::any_of(base_, is_head, &ByName::value_type::first);
    if (stores_head || (!changes_head && !changes_embedding)) return;
    const bool needs_head = changes_head || runs_in("ForCausalLM") || runs_in("LMHeadModel") ||
                            runs_in("HeadsModel") || runs_in("Decoder") ||
                            config_.is_for_language_model();
    if (runs_in("ForConditionalGeneration") || runs_in("ForMaskedLM") ||
        runs_in("ForPreTraining") || runs_in("ForBlockDiffusion") || is_encoder_decoder(config) ||
        (needs_head && is_among(config["model_type"].text(), kTypesWithOtherHeads))) {
      refuse_adapter_part(embedding->second, "is tied to a head, which the adapter would undo");
    }
    if (needs_head) base_.emplace(kHeadWeight, embedding->second);
  }

  // With a tensor that was trained whole, or saved because the vocabulary grew.
  void replace(const std::string& name, const Weight& saved) {
    const auto base = find_base(name);
    if (base == base_.end()) {
      if (replace_experts(name, saved)) return;
      // A tied head is saved along with its embedding.
      if (name != kHeadWeight || has_untied_head()) {
        refuse_adapter_part(saved, "replaces no tensor of the base model");
      }
      base_.emplace(name, saved);
      return;
    }
    const Shape& shape = saved.shape();
    const ModelConfig config(checkpoint_.config(), checkpoint_.folder());
    if (shape != base->second.shape() &&
        (shape.empty() || config["vocab_size"].count() != shape[0])) {
      fail_input(
          "{} has the shape {}, but the base's has {}; if training added tokens, write their new "
          "count as \"vocab_size\" in {}, or else use this adapter's own base",
          origin_of(saved.stored->name, saved.stored->data), to_string(shape),
          to_string(base->second.shape()), kConfigName);
    }
    if (shape != base->second.shape() && has_floats(base->second, 2)) {
      old_token_count_ = base->second.shape()[0];
    }
    count_dropped(dropped_, "tensors that the adapter replaces");
    base->second = saved;
  }

  // peft never saves BART's bias for the logits, and may save an embedding without its head.
  void refuse_old_vocabulary() const {
    for (const auto& [name, weight] : base_) {
      const Shape& shape = weight.shape();
      if (!has_floats(weight, 2) || weight.is_adapted) continue;
      const bool has_token_rows = is_head(name) || is_token_embedding(name);
      if ((has_token_rows && shape[0] == old_token_count_) ||
          (name == "final_logits_bias" && shape[1] == old_token_count_)) {
        refuse_adapter_part(weight, "is for the vocabulary that the adapter has resized");
      }
    }
  }

  // False unless this is a stack of experts whose matrices the base stores one by one.
  bool replace_experts(const std::string& name, const Weight& saved) {
    for (const ExpertParameter& parameter : kExpertParameters) {
      const std::string module = stem_of(name, fmt::format(".{}", parameter.name));
      const std::optional<ExpertStack> experts = find_stack(module, parameter);
      if (!experts || !has_floats(saved, 3) || experts->shape != saved.shape()) continue;
      const uint64_t rows = experts->weights[0]->shape()[0];
      for (size_t i = 0; i < experts->weights.size(); ++i) {
        Weight& weight = *experts->weights[i];
        weight.tensor = slice_rows(saved.tensor, i * rows, rows);
        weight.scales = nullptr;
      }
      count_dropped(dropped_, "tensors that the adapter replaces", experts->weights.size());
      return true;
    }
    return false;
  }

  // peft goes by the layer's class, whatever the flag says.
  bool is_conv1d(const std::string& module) const {
    return has_conv1d_name(module) &&
           (config_.flag("fan_in_fan_out") || uses_conv1d(checkpoint_.config()));
  }

  static Weight take_part(ByName& parts, const std::string& key, const Shape& shape,
                          const Weight& sibling) {
    auto node = parts.extract(key);
    if (node.empty()) refuse_adapter_part(sibling, "has no " + key);
    if (!has_floats(node.mapped(), shape.size()) || node.mapped().shape() != shape) {
      refuse_adapter_part(node.mapped(),
                          fmt::format("is {} {}, expected floats of {}", node.mapped().encoding,
                                      to_string(node.mapped().shape()), to_string(shape)));
    }
    return std::move(node.mapped());
  }

  void apply(const std::string& module, ByName& parts) {
    const Weight first = parts.begin()->second;
    std::vector<ExpertStack> stacks;
    for (const ExpertParameter& parameter : kExpertParameters) {
      if (!config_.targets_parameter(fmt::format("{}.{}", module, parameter.name))) continue;
      if (std::optional<ExpertStack> experts = find_stack(module, parameter)) {
        stacks.push_back(std::move(*experts));
      }
    }
    if (stacks.empty()) {
      apply_to_matrix(module, parts, first);
    } else {
      apply_to_stacks(stacks, parts, first);
    }
    if (!parts.empty()) {
      refuse_adapter_part(parts.begin()->second, "is not called for by its config");
    }
  }

  void apply_to_matrix(const std::string& module, ByName& parts, const Weight& first) {
    const std::string name = module + ".weight";
    const auto found = find_base(name);
    if (found == base_.end() || !has_floats(found->second, 2)) {
      refuse_adapter_part(first, "adapts no matrix of the base model");
    }
    const bool is_parameter = config_.targets_parameter(name);
    if (!is_parameter && !config_.targets(module)) {
      refuse_adapter_part(first, "is for a module that is no target");
    }
    Weight& base = found->second;
    for (const auto& [key, part] : parts) base.stored_bytes += part.stored_bytes;
    const bool is_embedding = parts.contains("lora_embedding_A");
    if (is_embedding && is_token_embedding(name) &&
        is_among(checkpoint_.config()["model_type"].text(), kTypesWithNormedEmbeddings)) {
      fail_input(
          "{} acts after the embedding's norm, so no merged matrix computes the same; run the "
          "adapter unmerged, in peft",
          origin_of(first.stored->name, first.stored->data));
    }
    const bool is_transposed = is_embedding || (is_conv1d(module) && !is_parameter);
    const uint64_t outputs = base.shape()[is_transposed ? 1 : 0];
    const uint64_t inputs = base.shape()[is_transposed ? 0 : 1];
    const uint64_t rank = config_.rank_of(is_parameter ? name : module);
    const float scale = config_.scale_of(is_parameter ? name : module);
    const std::string stem = is_embedding ? "lora_embedding_" : "lora_";
    const Weight a = take_part(parts, stem + "A", {rank, inputs}, first);
    const Weight b = take_part(parts, stem + "B", {outputs, rank}, first);
    const LowRankUpdate update(a.tensor, b.tensor, is_transposed);
    base.tensor = plus_low_rank(base.tensor, update.left, update.right, scale);
    base.scales = nullptr;
    base.is_adapted = true;
    if (config_.flag("use_dora")) {
      if (is_transposed) config_.refuse("use_dora");
      const Weight norms = take_part(parts, "lora_magnitude_vector", {outputs}, first);
      base.tensor = with_row_norms(base.tensor, as_column(norms.tensor));
    }
    if (config_.flag("lora_bias")) {
      add_bias(module, take_part(parts, "lora_B.bias", {outputs}, first).tensor, scale);
    }
  }

  std::optional<ExpertStack> find_stack(const std::string& module,
                                        const ExpertParameter& parameter) {
    const std::string name = fmt::format("{}.{}", module, parameter.name);
    if (const auto found = find_base(name); found != base_.end() && has_floats(found->second, 3)) {
      return ExpertStack{name, {&found->second}, found->second.shape()};
    }
    const size_t step = parameter.matrices_per_expert;
    for (const auto& spelling : parameter.spellings) {
      std::vector<Weight*> weights;
      for (size_t i = 0;; ++i) {
        const auto found =
            find_base(fmt::format("{}.{}.{}.weight", module, i / step, spelling.at(i % step)));
        if (found == base_.end() || !has_floats(found->second, 2) ||
            (i != 0 && found->second.shape() != weights[0]->shape())) {
          break;
        }
        weights.push_back(&found->second);
      }
      if (weights.empty() || weights.size() % step != 0) continue;
      const Shape& matrix = weights[0]->shape();
      return ExpertStack{name, weights, {weights.size() / step, step * matrix[0], matrix[1]}};
    }
    return std::nullopt;
  }

  void apply_to_stacks(std::span<const ExpertStack> stacks, ByName& parts, const Weight& first) {
    const auto nesting = [&](const ExpertStack& experts) -> std::string {
      return &experts == &stacks.back() ? "" : "base_layer.";
    };
    // Which way round the product goes depends on the experts' class and on the version of peft.
    // It is the same for all of a module's stacks, and any that is not square shows it.
    const auto oblong = std::ranges::find_if(
        stacks, [](const ExpertStack& experts) { return experts.shape[1] != experts.shape[2]; });
    if (oblong == stacks.end()) config_.refuse("target_parameters");
    const auto a = parts.find(nesting(*oblong) + "lora_A");
    const bool is_transposed = a != parts.end() && a->second.tensor->columns() == oblong->shape[1];
    for (const ExpertStack& experts : stacks) {
      const uint64_t ranks = experts.shape[0] * config_.rank_of(experts.name);
      const Shape a_shape{ranks, experts.shape[is_transposed ? 1 : 2]};
      const Shape b_shape{experts.shape[is_transposed ? 2 : 1], ranks};
      const Weight all_a = take_part(parts, nesting(experts) + "lora_A", a_shape, first);
      const Weight all_b = take_part(parts, nesting(experts) + "lora_B", b_shape, first);
      apply_to_stack(experts, all_a, all_b, is_transposed);
    }
  }

  // A is [experts, rank, inputs], and B [outputs, rank, experts].
  void apply_to_stack(const ExpertStack& experts, const Weight& a, const Weight& b,
                      bool is_transposed) {
    if (b.is_packed) refuse_adapter_part(b, "is quantized");
    const uint64_t count = experts.shape[0];
    const uint64_t outputs = b.shape()[0];
    const uint64_t rank = b.shape()[1] / count;
    const float scale = config_.scale_of(experts.name);
    const StoredTensor& by_expert =
        checkpoint_.transposer().transposed(*b.stored, {outputs * rank, count});
    const TensorPtr all_b = stored_tensor(by_expert.name, *by_expert.dtype->codec,
                                          {count * outputs, rank}, by_expert.data);
    const bool is_fused = experts.weights[0]->shape().size() == 3;
    const uint64_t rows = experts.weights[0]->shape()[is_fused ? 1 : 0];
    std::vector<TensorPtr> merged;
    for (uint64_t expert = 0; expert < count; ++expert) {
      const LowRankUpdate update(slice_rows(a.tensor, expert * rank, rank),
                                 slice_rows(all_b, expert * outputs, outputs), is_transposed);
      for (uint64_t row = 0; row < experts.shape[1]; row += rows) {
        const TensorPtr base = is_fused
                                   ? slice_rows(experts.weights[0]->tensor, expert * rows, rows)
                                   : experts.weights[merged.size()]->tensor;
        merged.push_back(
            plus_low_rank(base, slice_rows(update.left, row, rows), update.right, scale));
      }
    }
    if (is_fused) merged = {stack(merged)};
    for (size_t i = 0; i < merged.size(); ++i) {
      experts.weights[i]->tensor = merged[i];
      experts.weights[i]->scales = nullptr;
    }
    experts.weights[0]->stored_bytes += a.stored_bytes + b.stored_bytes;
  }

  void add_bias(const std::string& module, const TensorPtr& addend, float scale) {
    const auto found = find_base(module + ".bias");
    if (found == base_.end() || found->second.tensor->shape() != addend->shape() ||
        !found->second.is_numeric() || config_.flag("use_dora")) {
      config_.refuse("lora_bias");
    }
    TensorPtr& bias = found->second.tensor;
    bias = plus_low_rank(bias, literal_floats(std::array{1.0F}), addend, scale);
  }

  const Checkpoint& checkpoint_;
  LoraConfig config_;
  std::vector<DroppedTensors>& dropped_;
  ByName base_;
  ByName saved_;
  std::map<std::string, ByName> modules_;  // each with its parts of LoRA
  std::set<std::string> adapter_names_;
  uint64_t old_token_count_ = 0;  // 0 unless the adapter has resized the vocabulary
};

bool has_adapter(const Checkpoint& checkpoint) {
  return checkpoint.companion(kAdapterConfigName) != nullptr;
}

// The head or the embedding, if the adapter has changed it and the other is there too.
const Weight* find_untied(const std::vector<Weight>& weights) {
  if (std::ranges::none_of(weights, is_head, &Weight::name) ||
      std::ranges::none_of(weights, is_token_embedding, &Weight::name)) {
    return nullptr;
  }
  const auto found = std::ranges::find_if(weights, [](const Weight& weight) {
    return weight.is_adapted && (is_head(weight.name) || is_token_embedding(weight.name));
  });
  return found != weights.end() ? &*found : nullptr;
}

// T5's setting also scales its logits, and the others' shares further tensors.
bool ties_more_than_head(const Json& config) {
  return ties_embeddings(config) && config["scale_decoder_outputs"].boolean().value_or(true) &&
         (is_encoder_decoder(config) ||
          is_among(config["model_type"].text(), "prophetnet zamba zamba2"));
}

}  // namespace

bool ties_text_model(const Json& config) {
  return config["text_config"]["tie_word_embeddings"].boolean().value_or(false);
}

bool is_untied_by_adapter(const Weights& weights) { return find_untied(weights.all()) != nullptr; }

void merge_adapter(const Checkpoint& checkpoint, std::vector<Weight>& weights,
                   std::vector<DroppedTensors>& dropped, std::vector<std::string>& notes) {
  if (!has_adapter(checkpoint)) {
    refuse_adapter_without_config(checkpoint, weights);
    return;
  }
  AdapterMerger merger(checkpoint, dropped);
  weights = merger.merge(std::move(weights));
  if (const Weight* untied = find_untied(weights);
      untied != nullptr && ties_more_than_head(checkpoint.config())) {
    refuse_adapter_part(*untied, "is adapted and tied, and untying this model changes more");
  }
  notes.push_back(fmt::format("the LoRA adapter of {} is merged into {}",
                              join_path(checkpoint.folder(), kAdapterConfigName),
                              count_of(merger.module_count(), "module")));
}

}  // namespace kconv
