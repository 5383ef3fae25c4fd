#include "tools/terminal/command.h"

#include "formats/io/file_system.h"
#include "quant/error.h"
#include "tools/terminal/units.h"

namespace kconv {

std::vector<std::string> Argument::spellings() const {
  std::vector<std::string> all(1);
  for (const char c : names) {
    if (c == ',') {
      all.emplace_back();
    } else {
      all.back() += c;
    }
  }
  return all;
}

void Command::add(Argument argument) {
  argument.take = [this, place = arguments_.size(),
                   take = std::move(argument.take)](const std::string& text) {
    given_.push_back(place);
    take(text);
  };
  arguments_.push_back(std::move(argument));
}

void Command::add_flag(std::string names, std::string help, bool& value) {
  add({std::move(names), "", std::move(help), [&value](const std::string&) { value = true; }});
}

void Command::add_text(std::string names, std::string value_name, std::string help,
                       std::string& value) {
  add({std::move(names), std::move(value_name), std::move(help),
       [&value](const std::string& text) { value = text; }});
}

void Command::add_path(std::string names, std::string help, std::string& value, bool is_required) {
  const auto take = [&value](const std::string& text) {
    if (text.empty()) fail_usage("is empty; give a path");
    value = text;
  };
  add({std::move(names), "PATH", std::move(help), take, is_required});
}

void Command::add_variant(std::string& value) {
  add_text("--variant", "NAME", "Read a checkpoint's model.NAME.safetensors, such as fp16 or int8",
           value);
}

void Command::add_paths(std::string names, std::string help, std::vector<std::string>& values) {
  const auto take = [&values](const std::string& text) {
    const bool is_one = text.find(',') == std::string::npos || system_files().status(text);
    if (text.find_first_not_of(',') == std::string::npos) fail_usage("is empty; give a path");
    for (size_t at = 0, end = 0; at < text.size(); at = end + 1) {
      end = is_one ? text.size() : std::min(text.find(',', at), text.size());
      if (end != at) values.push_back(text.substr(at, end - at));
    }
  };
  add({std::move(names), "PATHS", std::move(help), take, false, true});
}

void Command::add_count(std::string names, std::string help, size_t& value) {
  add({std::move(names), "N", std::move(help),
       [&value](const std::string& text) { value = parse_count(text, INT32_MAX); }});
}

void Command::add_size(std::string name, std::string help, uint64_t& value) {
  add({std::move(name), "SIZE", std::move(help),
       [&value](const std::string& text) { value = parse_size(text); }});
}

void Command::add_threads(std::string names, size_t& value) {
  add({std::move(names), "N", "Threads that compute (default: one for each core)",
       [&value](const std::string& text) { value = parse_threads(text); }});
}

}  // namespace kconv
