#include "formats/vocabulary/tokenizer_settings.h"

#include "formats/io/path.h"
#include "formats/vocabulary/plain_text.h"
#include "quant/error.h"

namespace kconv {

Json read_tokenizer_settings(const Checkpoint& checkpoint) {
  Json settings = checkpoint.companion_json(kTokenizerSettingsName);
  if (!settings.is_object()) settings = Json(Json::Kind::kObject, "");
  const std::string path = join_path(checkpoint.folder(), kTokenizerSettingsName);
  // Python takes even "false" for true.
  for (const char* key : {"add_bos_token", "add_eos_token", "add_prefix_space", "fix_mistral_regex",
                          "legacy", "split_special_tokens"}) {
    if (settings[key].is_null() || settings[key].boolean().has_value()) continue;
    fail_input("{}: {} is neither true nor false; write one of those, without quotes", path, key);
  }
  for (const char* key : {"split_special_tokens", "fast_tokenizer_files"}) {
    if (settings[key].boolean() != true && settings[key].items().empty()) continue;
    fail_input("{}: sets {}, which is not supported; remove it if the model works without", path,
               key);
  }

  const Json older = checkpoint.companion_json("special_tokens_map.json");
  const bool older_counts = !lists_added_tokens(settings);
  for (const std::string& key : older.keys()) {
    Json* own = settings.find(key);
    if (own == nullptr) {
      settings.append(key, older[key]);
    } else if (older_counts && own->is_array()) {
      for (const Json& token : older[key].items()) own->append(token);
    } else if (older_counts) {
      *own = older[key];
    }
  }
  return settings;
}

bool lists_added_tokens(const Json& settings) {
  return settings["added_tokens_decoder"].is_object();
}

const std::string& spelling_of(const Json& token) {
  return token.is_object() ? token["content"].text() : token.text();
}

std::string_view tokenizer_class(const Json& settings, const Json& config) {
  std::string_view name = settings["tokenizer_class"].text();
  if (name.empty()) name = config["tokenizer_class"].text();
  if (name.ends_with("Fast")) name.remove_suffix(4);
  if (!name.empty()) return has_word("PreTrainedTokenizer TokenizersBackend", name) ? "" : name;
  const std::string& type = config["model_type"].text();
  if (type == "gpt2") return "GPT2Tokenizer";
  return has_word("qwen2 qwen2_moe qwen3 qwen3_moe", type) ? "Qwen2Tokenizer" : "";
}

std::map<std::string, std::string> default_tokens_of(std::string_view tokenizer_class) {
  const std::string end = "<|endoftext|>";
  if (tokenizer_class == "LlamaTokenizer") {
    return {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}};
  }
  if (tokenizer_class == "GPT2Tokenizer") {
    return {{"bos_token", end}, {"eos_token", end}, {"unk_token", end}};
  }
  if (tokenizer_class != "Qwen2Tokenizer") return {};
  return {{"bos_token", ""}, {"eos_token", end}, {"unk_token", end}, {"pad_token", end}};
}

}  // namespace kconv
