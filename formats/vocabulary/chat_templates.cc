// A checkpoint's chat templates. Later places override earlier ones, as in transformers.
#include "formats/io/path.h"
#include "formats/limits.h"
#include "formats/vocabulary/plain_text.h"
#include "formats/vocabulary/token_files.h"

namespace kconv {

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
