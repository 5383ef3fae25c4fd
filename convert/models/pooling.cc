#include "convert/models/pooling.h"

#include <algorithm>

#include "convert/graph/transforms.h"
#include "convert/models/labels.h"
#include "convert/models/rerank_prompt.h"
#include "convert/sources/settings_keys.h"
#include "convert/text.h"
#include "formats/io/path.h"
#include "formats/letter_case.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::string_view kModulesName = "modules.json";
constexpr std::string_view kEmbeddingSettingsName = "embedding_config.json";
constexpr std::string_view kSentenceSettingsName = "config_sentence_transformers.json";
constexpr std::string_view kClassifierName = "cls.output.weight";
constexpr uint32_t kLastTokenPooling = 3;
constexpr uint32_t kRankPooling = 4;

struct PoolingMode {
  std::string_view name;  // in "pooling_mode"
  std::string_view flag;  // which older configs have in its place
  uint32_t gguf_id = 0;   // 0 if llama.cpp lacks it
};

constexpr std::array kPoolingModes{
    PoolingMode{"mean", "pooling_mode_mean_tokens", 1},
    PoolingMode{"cls", "pooling_mode_cls_token", 2},
    PoolingMode{"lasttoken", "pooling_mode_lasttoken", kLastTokenPooling},
    PoolingMode{"max", "pooling_mode_max_tokens"},
    PoolingMode{"mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"},
    PoolingMode{"weightedmean", "pooling_mode_weightedmean_tokens"},
};

std::string module_class(const Json& module) {
  const std::string& type = module["type"].text();
  // Any other package's is the model's own code.
  return type.starts_with("sentence_transformers.") ? type.substr(type.rfind('.') + 1) : "";
}

// sentence-transformers joins the vectors of several modes, which llama.cpp cannot.
void describe_pooling_mode(const ModelConfig& settings, Model& model) {
  const Json& named = settings["pooling_mode"];
  const std::string& name = named.items().size() == 1 ? named.items().front().text() : named.text();
  const PoolingMode* chosen = nullptr;
  for (const PoolingMode& mode : kPoolingModes) {
    if (named.is_null() ? !settings.flag(mode.flag, false) : name != mode.name) continue;
    if (chosen != nullptr || mode.gguf_id == 0) {
      settings.refuse_unsupported(named.is_null() ? mode.flag : "pooling_mode");
    }
    chosen = &mode;
  }
  if (chosen == nullptr) settings.refuse("pooling_mode", "one of mean, cls and lasttoken");
  if (chosen->name != "lasttoken") settings.allow_only("include_prompt", "true");
  model.set_count("pooling_type", chosen->gguf_id);
}

// The score comes from the head's rows for two tokens.
void describe_ranking(std::vector<uint64_t> rows, Model& model) {
  TensorPtr head = model.find("output.weight");
  if (head == nullptr) head = model.find("token_embd.weight");
  model.tensors.push_back({std::string(kClassifierName),
                           pick_rows(head, head->rows(), std::move(rows), {2, head->columns()})});
  model.set_count("pooling_type", kRankPooling);
  model.metadata.set_strings(model.key("classifier.output_labels"),
                             std::vector<std::string>{"yes", "no"});
}

void describe_logit_score(const ModelConfig& settings, Model& model) {
  std::vector<uint64_t> rows;
  for (const std::string_view key : {"true_token_id", "false_token_id"}) {
    if (!settings.has(key)) settings.refuse_unsupported(key);
    rows.push_back(settings.count(key));
    if (rows.back() >= model.find("token_embd.weight")->rows()) {
      settings.refuse(key, "less than vocab_size");
    }
  }
  describe_ranking(std::move(rows), model);
}

void describe_named_reranker(const Checkpoint& checkpoint, Model& model) {
  const Vocabulary vocabulary =
      read_vocabulary(checkpoint, model.find("token_embd.weight")->rows());
  std::vector<uint64_t> rows;
  for (const std::string_view word : {"yes", "no"}) {
    rows.push_back(std::ranges::find(vocabulary.tokens, word) - vocabulary.tokens.begin());
    if (rows.back() == vocabulary.tokens.size()) return;
  }
  describe_ranking(std::move(rows), model);
}

}  // namespace

bool pools_states(const Checkpoint& checkpoint) {
  const Json modules = checkpoint.companion_json(kModulesName);
  return std::ranges::count(modules.items(), "Pooling", module_class) != 0 ||
         !checkpoint.companion_json(kEmbeddingSettingsName)["pooling"].is_null();
}

bool is_named_reranker(const Checkpoint& checkpoint) {
  if (checkpoint.companion(kModulesName) != nullptr) return false;
  const InputFile* card = checkpoint.companion("README.md");
  const std::string names =
      model_name_of(checkpoint.folder()) + checkpoint.config()["_name_or_path"].text();
  return contains(lower_case(names), "qwen3-reranker") ||
         (card != nullptr && contains(lower_case(text_of(card->file->map())), "# qwen3-reranker"));
}

void describe_pooling(const Checkpoint& checkpoint, Model& model) {
  const Json modules = checkpoint.companion_json(kModulesName);
  const bool may_rank = model.metadata.string("general.architecture") == "qwen3";
  for (const Json& module : modules.items()) {
    const std::string kind = module_class(module);
    // llama.cpp normalizes embeddings unless it is told not to.
    if (kind == "Transformer" || kind == "Normalize") continue;
    if (kind != "Pooling" && (kind != "LogitScore" || !may_rank)) {
      fail_input(
          "{}: lists the module \"{}\", which is not supported in a GGUF of this architecture; "
          "\"kconv dequant\" can still unpack this model",
          join_path(checkpoint.folder(), kModulesName), module["type"].text());
    }
    const std::string name = join_path(module["path"].text(), kConfigName);
    const Json json = checkpoint.companion_json(name);
    const ModelConfig settings(json, join_path(checkpoint.folder(), name));
    if (json.is_null()) {
      fail_input("{}: is missing, though {} lists it; download it too", settings.origin(),
                 kModulesName);
    }
    (kind == "Pooling" ? describe_pooling_mode : describe_logit_score)(settings, model);
  }
  if (may_rank && is_named_reranker(checkpoint) && !pools_states(checkpoint)) {
    describe_named_reranker(checkpoint, model);
  }
  if (model.metadata.has(model.key("pooling_type")) || !pools_states(checkpoint)) return;
  const Json json = checkpoint.companion_json(kEmbeddingSettingsName);
  ModelConfig(json, join_path(checkpoint.folder(), kEmbeddingSettingsName))
      .allow_any_of("pooling", {"last_token"});
  model.set_count("pooling_type", kLastTokenPooling);
}

std::vector<std::string> apply_text_settings(const Checkpoint& checkpoint, const Model& model,
                                             Vocabulary& vocabulary) {
  std::vector<std::string> causes;
  if (!model.metadata.has(model.key("pooling_type"))) return causes;
  const bool ranks = model.find(kClassifierName) != nullptr;
  const auto note = [&](std::string_view file, const std::optional<std::string>& key) {
    if (!key) return;
    causes.push_back(fmt::format("{}: sets \"{}\", which llama.cpp does not apply",
                                 join_path(checkpoint.folder(), file), *key));
  };

  const Json outer = checkpoint.companion_json(kSentenceSettingsName);
  note(kSentenceSettingsName,
       find_unknown_key(outer,
                        "__version__ activation_fn default_prompt_name keep_in_fp32_modules "
                        "model_type prompts requirements similarity_fn_name truncate_dim"));
  const std::string& prompt = outer["prompts"][outer["default_prompt_name"].text()].text();
  if (!ranks && !prompt.empty()) note(kSentenceSettingsName, "default_prompt_name");
  const uint64_t width = model.find("token_embd.weight")->columns();
  if (outer["truncate_dim"].count().value_or(width) < width) {
    note(kSentenceSettingsName, "truncate_dim");
  }
  // llama.cpp's score is the sigmoid's, and the logit ranks alike.
  const std::string& activation = outer["activation_fn"].text();
  if (!activation.empty() && !activation.ends_with(".Identity") &&
      !activation.ends_with(".Sigmoid")) {
    note(kSentenceSettingsName, "activation_fn");
  }

  const Json modules = checkpoint.companion_json(kModulesName);
  const std::string folder = modules.items().empty() ? "" : modules.items().front()["path"].text();
  const std::string inner_name = (folder.empty() ? "" : folder + "/") + "sentence_bert_config.json";
  const Json inner = checkpoint.companion_json(inner_name);
  note(inner_name, find_unknown_key(inner,
                                    "backend max_seq_length modality_config module_output_name "
                                    "processing_kwargs transformer_task unpad_inputs"));
  // Those of a chat template count only where that is used, and then it must have no conditions.
  if (find_unknown_key(inner["processing_kwargs"], "chat_template")) {
    note(inner_name, "processing_kwargs");
  }
  const Json& modalities = inner["modality_config"];
  const Json& text = modalities["text"];
  const bool uses_template = modalities["message"].is_object();
  if ((!ranks && uses_template) ||
      (text.is_object() &&
       (text["method"].text() != "forward" ||
        text["method_output_name"].text() != (ranks ? "logits" : "last_hidden_state")))) {
    note(inner_name, "modality_config");
  }
  if (!ranks || vocabulary.chat_templates.contains("rerank")) return causes;

  const auto found = vocabulary.chat_templates.find("default");
  const std::string source = found == vocabulary.chat_templates.end() ? "" : found->second;
  std::optional<std::string> own;
  if (modalities.is_null() && !contains(source, "query\"") && !contains(source, "query'")) {
    own = qwen_rerank_prompt(prompt);
  } else if (modalities.is_null() || uses_template) {
    own = rerank_prompt_of(source, prompt);
  }
  if (own) {
    vocabulary.chat_templates["rerank"] = *own;
  } else {
    causes.push_back(fmt::format(
        "{}: has no chat template that only puts a query and a document into a text, nor that text "
        "with {{query}} and {{document}} in additional_chat_templates/rerank.jinja",
        checkpoint.folder()));
  }
  return causes;
}

}  // namespace kconv
