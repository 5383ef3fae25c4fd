#include "tools/terminal/help.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <sstream>
#include <utility>

namespace kconv {
namespace {

// `text` starts `indent` columns in, after `label` or below it.
std::string entry(const std::string& label, std::string_view text, size_t indent, size_t columns) {
  std::string lines;
  std::string line = label;
  if (!label.empty() && label.size() + 2 > indent) lines = std::exchange(line, "") + '\n';
  line.resize(indent, ' ');
  std::istringstream words{std::string(text)};
  for (std::string word; words >> word;) {
    if (line.size() > indent && line.size() + 1 + word.size() > columns) {
      lines += std::exchange(line, std::string(indent, ' ')) + '\n';
    }
    line += line.size() > indent ? ' ' + word : word;
  }
  return lines + line + '\n';
}

std::string label_of(const Argument& argument) {
  const std::vector<std::string> names = argument.spellings();
  const bool has_value = !argument.is_positional() && !argument.value_name.empty();
  return fmt::format("  {}{}", fmt::join(names, ", "), has_value ? ' ' + argument.value_name : "");
}

std::string usage_of(std::string_view program, const Command& command) {
  std::string usage(program);
  if (!command.description().name.empty()) usage += fmt::format(" {}", command.description().name);
  for (const Argument& argument : command.arguments()) {
    if (argument.is_positional()) {
      usage += argument.is_required ? ' ' + argument.names : " [" + argument.names + ']';
    } else if (argument.is_required) {
      usage += fmt::format(" {} {}", argument.spellings().front(), argument.value_name);
    }
  }
  return usage + " [OPTIONS]";
}

}  // namespace

std::string help_text(const Program& program, const Commands& commands, const Command& command,
                      size_t columns) {
  const size_t indent = columns >= 72 ? 28 : 6;
  const auto& [name, summary, example] = command.description();
  std::string text = entry("", name.empty() ? program.summary : summary, 0, columns) + "\nUsage:\n";
  if (!command.arguments().empty()) text += entry("", usage_of(program.name, command), 2, columns);
  if (name.empty()) {
    text += fmt::format("  {} COMMAND ...\n\nCommands, each with its own --help:\n", program.name);
    for (const auto& other : std::span(commands).subspan(1)) {
      text += entry(fmt::format("  {}", other->description().name), other->description().summary,
                    14, columns);
    }
  }
  text += "\nArguments:\n";
  for (const Argument& argument : command.arguments()) {
    text += entry(label_of(argument), argument.help, indent, columns);
  }
  for (const Argument& argument : standard_arguments(command)) {
    text += entry(label_of(argument), argument.help, indent, columns);
  }
  return example.empty() ? text
                         : text + fmt::format("\nExample:\n  {} {}\n", program.name, example);
}

}  // namespace kconv
