#include "convert/sources/tied_head.h"

#include <algorithm>
#include <cstdlib>

#include "convert/sources/settings_keys.h"
#include "convert/text.h"
#include "quant/error.h"

namespace kconv {
namespace {

// These load a head as lm_head.weight, and tie_word_embeddings does nothing else in them. Other
// types name their heads otherwise (BERT), scale their logits by that setting (T5), or share more
// tensors by it (Zamba). tests/peers/test_tied_adapters.py compares each of these with peft.
constexpr std::string_view kTypesThatUntie =
    "bloom cohere cohere2 deepseek_v2 deepseek_v3 ernie4_5 ernie4_5_moe exaone4 falcon gemma "
    "gemma2 gemma3 gemma3_text gemma4 gemma4_text glm4 glm4_moe gpt2 gpt_bigcode gpt_neo gpt_oss "
    "granite granitemoe granitemoehybrid hunyuan_v1_dense lfm2 lfm2_moe llama llava ministral "
    "ministral3 mistral mistral3 mixtral olmo olmo2 olmo3 opt phi3 qwen2 qwen2_5_vl qwen2_moe "
    "qwen2_vl qwen3 qwen3_5 qwen3_5_text qwen3_moe qwen3_next qwen3_vl smollm3 starcoder2";

// transformers 4 left the key out if it was true, and 5 does if the type has no such setting. Some
// multimodal models, such as Llama 3.2 Vision, have it only in their text_config.
bool ties_embeddings(const Json& config, bool stores_head = false) {
  if (ModelConfig(config, "").is_null("tie_word_embeddings")) return false;
  const bool is_usual =
      std::strtoul(config["transformers_version"].text().c_str(), nullptr, 10) < 5;
  return config["tie_word_embeddings"].boolean().value_or(
      !stores_head || config["text_config"]["tie_word_embeddings"].boolean().value_or(is_usual));
}

void refuse_unless_it_unties(const Json& config, const Weight& weight) {
  const std::string_view model_type = config["model_type"].text();
  if (is_among(model_type, kTypesThatUntie)) return;
  fail_input(
      "{} is tied, and the adapter changes it or its twin, but untying may change more in a model "
      "of the type \"{}\"; run the adapter unmerged, in peft",
      origin_of(weight.stored->name, weight.stored->data), model_type);
}

// A model's body, or a body with a classifier.
bool is_headless_class(std::string_view name) {
  return (name.ends_with("Model") && !contains(name, "Head")) || name.ends_with("Classification") ||
         name.ends_with("QuestionAnswering");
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

}  // namespace

void TiedHead::restore_embedding() {
  WeightsByName& base = tensors_.base;
  const Json& config = checkpoint_.config();
  const bool is_gpt2 = config["model_type"].text() == "gpt2";
  const std::string name = is_gpt2 ? "transformer.wte.weight" : "model.embed_tokens.weight";
  if (!config["tie_word_embeddings"].boolean().value_or(is_gpt2) || !base.contains(kHeadWeight) ||
      std::ranges::any_of(base, is_token_embedding, &WeightsByName::value_type::first)) {
    return;
  }
  const bool is_named = changes(name) || tensors_.saved.contains(name) ||
                        tensors_.tokens.contains(stem_of(name, ".weight"));
  if (!is_named && !(changes(kHeadWeight) && (is_gpt2 || base.contains("model.norm.weight")))) {
    return;
  }
  base.emplace(name, base.at(kHeadWeight));
  if (keeps_tie(name)) base.erase(kHeadWeight);
}

std::optional<std::pair<std::string, Weight>> TiedHead::unsaved_twin() {
  WeightsByName& base = tensors_.base;
  const Json& config = checkpoint_.config();
  const auto head = tensors_.find_base(kHeadWeight);
  const auto embedding =
      std::ranges::find_if(base, is_token_embedding, &WeightsByName::value_type::first);
  const bool stores_head = head != base.end();
  if (embedding == base.end() ||
      !(ties_embeddings(config, stores_head) || ties_text_model(config))) {
    return std::nullopt;
  }
  std::vector<std::string> saved;
  for (const auto& [name, weight] : tensors_.saved) {
    if (names_main_head(name) || tensors_.find_base(name) == embedding) saved.push_back(name);
  }
  // The head of a base that stores none follows the embedding by itself.
  if (saved.size() != 1 || lora_.saves(stem_of(saved[0], ".weight")) ||
      !(stores_head ? has_floats(head->second, 2) && has_floats(embedding->second, 2) &&
                          has_same_values(*head->second.tensor, *embedding->second.tensor)
                    : saves_head())) {
    return std::nullopt;
  }
  return std::pair((saves_head() ? embedding : head)->first, tensors_.saved.at(saved[0]));
}

void TiedHead::untie() {
  WeightsByName& base = tensors_.base;
  const Json& config = checkpoint_.config();
  const bool stores_head = std::ranges::any_of(base, is_head, &WeightsByName::value_type::first);
  if (!ties_embeddings(config, stores_head) &&
      !(config["decoder"].is_object() && ties_embeddings(config["decoder"])) &&
      (!ties_text_model(config) || saves_head())) {
    return;
  }
  const auto embedding =
      std::ranges::find_if(base, is_token_embedding, &WeightsByName::value_type::first);
  if (embedding == base.end()) {
    refuse_change_to_tied_matrix();
    return;
  }
  const bool changes_head = changes(kHeadWeight);
  const bool changes_embedding = changes(embedding->first);
  if (!changes_head && !changes_embedding) return;
  if (changes_head != changes_embedding && keeps_tie(embedding->first)) {
    // The head then follows the embedding, which a stale copy of it would not.
    if (changes_embedding && (saves_head() || !base.contains(kHeadWeight))) return;
    lora_.refuse("ensure_weight_tying");
  }
  if (!changes_head && runs_without_head()) return;
  refuse_unless_it_unties(config, embedding->second);
  if (!stores_head) base.emplace(kHeadWeight, embedding->second);
}

bool TiedHead::lacks_copy_of_head() {
  const Json& config = checkpoint_.config();
  return lora_.saves("lm_head") && !saves_head() && !changes(kHeadWeight) &&
         !lora_.flag("ensure_weight_tying") && !runs_without_head() &&
         is_among(config["model_type"].text(), kTypesThatUntie);
}

bool TiedHead::is_tied() const {
  const Json& config = checkpoint_.config();
  return ties_text_model(config) || ties_embeddings(config, tensors_.base.contains(kHeadWeight));
}

bool TiedHead::saves_head() const {
  return std::ranges::any_of(tensors_.saved, names_main_head, &WeightsByName::value_type::first);
}

bool TiedHead::changes(const std::string& weight_name) {
  const auto target = tensors_.base.find(weight_name);
  const auto is_target = [&](const std::string& name) {
    return name == weight_name || (weight_name == kHeadWeight && names_main_head(name)) ||
           (target != tensors_.base.end() && tensors_.find_base(name) == target);
  };
  return std::ranges::any_of(
             tensors_.modules,
             [&](const auto& entry) { return is_target(entry.first + ".weight"); }) ||
         std::ranges::any_of(tensors_.saved, [&](const auto& entry) {
           return lora_.saves(stem_of(entry.first, ".weight")) && is_target(entry.first);
         });
}

// peft ignores the flag unless the adapter has the head, or an embedding of the usual name.
bool TiedHead::keeps_tie(const std::string& embedding) {
  return lora_.flag("ensure_weight_tying") &&
         (embedding.ends_with("embed_tokens.weight") || changes(kHeadWeight) || saves_head());
}

// The base may have been saved from a class without a head, and trained in one that has it.
bool TiedHead::runs_without_head() const {
  const Json& config = checkpoint_.config();
  std::vector<std::string_view> classes;
  for (const Json& name : config["architectures"].items()) classes.emplace_back(name.text());
  if (!lora_.base_class().empty()) classes.push_back(lora_.base_class());
  return !classes.empty() && std::ranges::all_of(classes, is_headless_class) &&
         !lora_.is_for_language_model() && !config["is_encoder_decoder"].boolean().value_or(false);
}

// Where the embedding cannot be told by its name, any matrix with a row for each token may be it.
void TiedHead::refuse_change_to_tied_matrix() {
  const ModelConfig config(checkpoint_.config(), checkpoint_.folder());
  for (const auto& [name, weight] : tensors_.base) {
    const bool has_token_rows =
        has_floats(weight, 2) && config["vocab_size"].count() == weight.shape()[0];
    if ((name == kHeadWeight || has_token_rows) && changes(name)) {
      refuse_adapter_part(weight, "is adapted, and may stand for both the embedding and the head");
    }
  }
}

bool is_untied_by_adapter(const Weights& weights) { return find_untied(weights.all()) != nullptr; }

void refuse_unknown_untying(const Json& config, const std::vector<Weight>& merged) {
  const Weight* untied = find_untied(merged);
  if (untied != nullptr && (ties_embeddings(config, true) || ties_text_model(config))) {
    refuse_unless_it_unties(config, *untied);
  }
}

// A fine-tune may have trained only the rows of its new tokens, so all are compared.
bool has_same_values(const Tensor& a, const Tensor& b) {
  return a.shape() == b.shape() &&
         std::ranges::all_of(cut_tile(a.whole(), 64 * kKiB), [&](const Tile& tile) {
           return fetch_values(a, tile) == fetch_values(b, tile);
         });
}

bool names_main_head(const std::string& name) {
  return name == kHeadWeight || name == "language_model.lm_head.weight";
}

bool has_untied_head(const Json& config) {
  return !ties_embeddings(config) && !ties_text_model(config) &&
         std::ranges::any_of(config["architectures"].items(), [](const Json& name) {
           return name.text().ends_with("ForCausalLM") ||
                  name.text().ends_with("ForConditionalGeneration");
         });
}

bool ties_text_model(const Json& config) {
  return config["text_config"]["tie_word_embeddings"].boolean().value_or(false);
}

}  // namespace kconv
