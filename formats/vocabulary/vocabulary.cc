// Gathers a checkpoint's vocabulary from its token file, tokenizer_config.json and config.json.
#include "formats/vocabulary/vocabulary.h"

#include <algorithm>
#include <unordered_map>

#include "formats/io/path.h"
#include "formats/vocabulary/token_files.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::string_view kSettingsName = "tokenizer_config.json";

using TokenIds = std::unordered_map<std::string_view, uint32_t>;

bool looks_like_control(std::string_view text) {
  const auto between = [&](std::string_view start, std::string_view end) {
    return text.starts_with(start) && text.ends_with(end);
  };
  return between("<|", "|>") || between("<\uFF5C", "\uFF5C>") || between("<unused", ">") ||
         text == "<pad>" || text == "<mask>";
}

// llama.cpp aborts on a repeated token.
TokenIds index_tokens(const Vocabulary& vocabulary, const std::string& origin) {
  TokenIds ids;
  for (uint32_t id = 0; id < vocabulary.tokens.size(); ++id) {
    const auto [first, is_new] = ids.emplace(vocabulary.tokens[id], id);
    if (is_new) continue;
    fail_input("{}: tokens {} and {} are both \"{}\"; rename one of them", origin, first->second,
               id, first->first);
  }
  return ids;
}

void choose_special_ids(const Checkpoint& checkpoint, const Json& settings, const TokenIds& ids,
                        bool config_first, Vocabulary& vocabulary) {
  static constexpr std::array<std::pair<const char*, const char*>, 5> kKinds{
      {{"bos", "bos"}, {"eos", "eos"}, {"eot", "eot"}, {"unknown", "unk"}, {"padding", "pad"}}};
  for (const auto& [gguf_name, name] : kKinds) {
    const Json& token = settings[fmt::format("{}_token", name)];
    const auto named = ids.find(token.is_object() ? token["content"].text() : token.text());
    const Json& numbered = checkpoint.config()[fmt::format("{}_token_id", name)];
    const uint64_t number = (numbered.items().empty() ? numbered : numbered.items().front())
                                .count()
                                .value_or(UINT64_MAX);
    if (number < vocabulary.tokens.size() && (config_first || named == ids.end())) {
      vocabulary.special_ids[gguf_name] = static_cast<uint32_t>(number);
    } else if (named != ids.end()) {
      vocabulary.special_ids[gguf_name] = named->second;
    }
  }
}

// Later places override earlier ones, as in transformers.
std::map<std::string, std::string> read_chat_templates(const Checkpoint& checkpoint,
                                                       const Json& settings) {
  std::map<std::string, std::string> templates;
  const Json separate = checkpoint.companion_json("chat_template.json");
  for (const Json* entry : {&separate["chat_template"], &settings["chat_template"]}) {
    if (entry->is_string()) templates["default"] = entry->text();
    for (const Json& named : entry->items()) {
      templates[named["name"].text()] = named["template"].text();
    }
  }
  for (const InputFile* input : checkpoint.companions()) {
    const std::string name = file_name(input->name);
    if (input->name == "chat_template.jinja") {
      templates["default"] = read_whole(*input->file);
    } else if (input->name != name && name.ends_with(".jinja")) {
      templates[name.substr(0, name.rfind('.'))] = read_whole(*input->file);
    }
  }
  return templates;
}

}  // namespace

void set_token(Vocabulary& vocabulary, const std::string& origin, std::optional<uint64_t> id,
               std::string text, int32_t type) {
  if (!id || *id >= vocabulary.tokens.size() || text.empty()) {
    fail_input(
        "{}: token \"{}\" has no id among the model's {} tokens; use the tokenizer that came "
        "with these weights",
        origin, text, vocabulary.tokens.size());
  }
  vocabulary.tokens[*id] = std::move(text);
  vocabulary.types[*id] = type;
}

void set_added_token(Vocabulary& vocabulary, const std::string& origin, std::optional<uint64_t> id,
                     const Json& entry) {
  // Tokenizers often define a few tokens more than the embedding has. The model cannot use them.
  if (id && *id >= vocabulary.tokens.size()) return;
  const std::string& text = entry["content"].text();
  const bool is_control = entry["special"].boolean() == true || looks_like_control(text);
  set_token(vocabulary, origin, id, text, is_control ? kControlToken : kUserDefinedToken);
}

Vocabulary read_vocabulary(const Checkpoint& checkpoint, uint64_t token_count,
                           const std::string& pre_tokenizer) {
  Vocabulary vocabulary{.pre_tokenizer = pre_tokenizer};
  vocabulary.types.assign(token_count, kUnusedToken);
  for (uint64_t id = 0; id < token_count; ++id) {
    vocabulary.tokens.push_back(fmt::format("[PAD{}]", id));
  }

  const InputFile* tiktoken = checkpoint.companion("tiktoken.model");
  const InputFile* input = tiktoken != nullptr ? tiktoken : checkpoint.companion("tokenizer.json");
  if (input == nullptr) {
    fail_input(
        "{}: holds neither tokenizer.json nor tiktoken.model; download the model's tokenizer",
        checkpoint.folder());
  }
  (tiktoken != nullptr ? read_tiktoken : read_tokenizer_json)(*input, vocabulary);

  const std::string settings_path = join_path(checkpoint.folder(), kSettingsName);
  const Json settings = checkpoint.companion_json(kSettingsName);
  if (tiktoken != nullptr && settings.is_null()) {
    fail_input("{}: is missing, and names the special tokens; download it", settings_path);
  }
  const Json& added = settings["added_tokens_decoder"];
  for (size_t i = 0; i < added.keys().size(); ++i) {
    const Json id(Json::Kind::kNumber, added.keys()[i]);
    set_added_token(vocabulary, settings_path, id.count(), added.items()[i]);
  }
  // Kimi's tokenizer names the end of a document as its EOS; its config names the end of a turn.
  choose_special_ids(checkpoint, settings, index_tokens(vocabulary, input->path),
                     tiktoken != nullptr, vocabulary);
  vocabulary.adds_bos = settings["add_bos_token"].boolean().value_or(vocabulary.adds_bos);
  vocabulary.adds_eos = settings["add_eos_token"].boolean().value_or(vocabulary.adds_eos);
  vocabulary.chat_templates = read_chat_templates(checkpoint, settings);
  return vocabulary;
}

}  // namespace kconv
