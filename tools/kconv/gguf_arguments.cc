#include "tools/kconv/gguf_arguments.h"

#include "convert/recipes/mixes.h"
#include "formats/model_location.h"
#include "formats/vocabulary/jinja_blocks.h"
#include "quant/error.h"
#include "tools/terminal/text_file.h"
#include "tools/terminal/units.h"

namespace kconv {

std::vector<Argument> KeyArguments::declare() {
  const auto take_template = [this](const std::string& path) {
    const std::string text = read_option_file(path);
    if (text.find_first_not_of(" \t\r\n") == std::string::npos) {
      fail_usage("{}: is empty; to have no template, use --remove-kv tokenizer.chat_template",
                 path);
    }
    if (ends_unclosed(text)) {
      fail_usage("{}: ends inside a Jinja tag or block; complete the template", path);
    }
    edits.set("tokenizer.chat_template=str:" + text);
    files.push_back(path);
  };
  return {
      repeatable({"--override-kv", "KEY=TYPE:VALUE", "Set a key; TYPE is int, float, bool or str",
                  [this](const std::string& text) {
                    if (text.starts_with("tokenizer.chat_template") && ends_unclosed(text)) {
                      fail_usage("the template ends inside a Jinja tag or block; complete it");
                    }
                    edits.set(text);
                  }}),
      repeatable({"--remove-kv", "KEY", "Leave a key out",
                  [this](const std::string& key) { edits.remove(key); }}),
      {"--chat-template-file", "PATH", "Set the chat template from a Jinja file", take_template}};
}

std::vector<Argument> SplitArguments::declare(std::string size_help, std::string count_help) {
  const auto take_count = [this](const std::string& text) {
    options.most_tensors = parse_count(text, INT32_MAX);
    if (options.most_tensors == 0) fail_usage("would leave no room for a tensor; give 1 or more");
  };
  return {{"--split-max-size", "SIZE", std::move(size_help),
           [this](const std::string& text) { options.most_bytes = parse_size(text); }},
          {"--split-max-tensors", "N", std::move(count_help), take_count},
          {"--no-tensor-first-split", "",
           "Put only the keys in the first split, so that \"kconv edit\" can change them",
           [this](const std::string&) { options.starts_empty = true; }}};
}

std::string locate_gguf(FileSystem& files, const std::string& typed) {
  ModelLocation location = locate_model(files, typed);
  if (!location.is_gguf) {
    fail_input("{}: is not a GGUF; make one with \"kconv quantize\"", location.path);
  }
  return std::move(location.path);
}

std::vector<std::string> mix_choices() {
  std::vector<std::string> names{"int8-g64", "int4-g32"};
  for (const Mix& mix : all_mixes()) {
    if (mix.base == nullptr || mix.base->encoder != nullptr) names.emplace_back(mix.name);
  }
  return names;
}

std::vector<std::string> type_choices() {
  std::vector<std::string> names;
  for (const Codec& type : kCodecs) {
    if (type.encoder != nullptr) names.emplace_back(type.name);
  }
  return names;
}

}  // namespace kconv
