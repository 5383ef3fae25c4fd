// A checkpoint's chat templates. Later places override earlier ones, as in transformers.
#include <fmt/format.h>

#include <cctype>

#include "formats/io/path.h"
#include "formats/json_writer.h"
#include "formats/limits.h"
#include "formats/vocabulary/plain_text.h"
#include "formats/vocabulary/token_files.h"

namespace kconv {
namespace {

bool has_variable(std::string_view text, std::string_view name) {
  const auto is_in_word = [&](size_t at) {
    return at < text.size() &&
           (std::isalnum(static_cast<uint8_t>(text[at])) != 0 || text[at] == '_');
  };
  for (size_t at = 0; (at = text.find(name, at)) != std::string_view::npos; ++at) {
    if (!is_in_word(at - 1) && !is_in_word(at + name.size())) return true;
  }
  return false;
}

// What transformers gives a template, with "" for nothing. Left out if only a class's code tells.
std::map<std::string, std::string> template_tokens(const Checkpoint& checkpoint) {
  const Json settings = read_tokenizer_settings(checkpoint);
  const std::string_view kind = tokenizer_class(settings, checkpoint.config());
  std::map<std::string, std::string> tokens = default_tokens_of(kind);
  if (kind.empty() && checkpoint.companion("tokenizer.json") != nullptr) {
    tokens = {{"bos_token", ""}, {"eos_token", ""}};
  }
  for (const Json* names :
       {&settings, &settings["extra_special_tokens"], &settings["model_specific_special_tokens"]}) {
    for (size_t i = 0; i < names->keys().size(); ++i) {
      const std::string& key = names->keys()[i];
      const Json& token = names->items()[i];
      if ((names != &settings || key.ends_with("_token")) && !token.boolean().has_value()) {
        tokens[key] = spelling_of(token);
      }
    }
  }
  return tokens;
}

}  // namespace

void define_template_tokens(const Checkpoint& checkpoint, Vocabulary& vocabulary) {
  for (const auto& [name, meant] : template_tokens(checkpoint)) {
    // llama.cpp defines two of them, with a token of its own choice where the GGUF has none.
    const bool is_defined = name == "bos_token" || name == "eos_token";
    const auto own = vocabulary.special_ids.find(name.substr(0, 3));
    const bool is_own =
        own != vocabulary.special_ids.end() && vocabulary.tokens[own->second] == meant;
    if (name.empty() || (is_defined ? is_own : meant.empty())) continue;
    const std::string value = JsonWriter().value(Json(Json::Kind::kString, meant)).finish();
    for (auto& [template_name, text] : vocabulary.chat_templates) {
      if (template_name == "rerank" || !has_variable(text, name) ||
          has_variable(text, "set " + name)) {
        continue;
      }
      // Jinja drops the line break after a statement.
      text = fmt::format("{{% set {} = {} %}}\n{}", name, value, text);
    }
  }
}

std::map<std::string, std::string> read_chat_templates(const Checkpoint& checkpoint,
                                                       const Json& settings) {
  std::map<std::string, std::string> templates;
  const auto add = [&](const std::string& name, const Json& text) {
    if (text.is_string()) templates[name] = with_plain_line_ends(text.text());
    kTemplateLimit.check(templates.size(), checkpoint.folder());
  };
  const Json separate = checkpoint.companion_json("chat_template.json");
  for (const Json* entry : {&separate["chat_template"], &settings["chat_template"]}) {
    add("default", *entry);
    for (size_t i = 0; i < entry->items().size(); ++i) {
      const Json& item = entry->items()[i];
      if (entry->is_object()) add(entry->keys()[i], item);
      add(item["name"].text(), item["template"]);
    }
  }
  if (checkpoint.companion("chat_template.jinja") != nullptr) templates.clear();
  for (const InputFile* input : checkpoint.companions()) {
    const std::string name = file_name(input->name);
    if (input->name == "chat_template.jinja") {
      templates["default"] = read_plain_text(*input);
    } else if (input->name != name && name.ends_with(".jinja")) {
      templates[name.substr(0, name.rfind('.'))] = read_plain_text(*input);
    }
    kTemplateLimit.check(templates.size(), checkpoint.folder());
  }
  return templates;
}

}  // namespace kconv
