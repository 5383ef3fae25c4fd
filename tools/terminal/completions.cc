#include "tools/terminal/completions.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace kconv {
namespace {

struct Completable {
  std::string name;  // empty for the program itself, which comes first
  std::string summary;
  std::vector<Argument> flags;
};

std::vector<Completable> completables_of(const Program& program) {
  std::vector<Completable> all;
  for (const auto& command : program.make_commands()) {
    const Command::Description& about = command->description();
    Completable next{std::string(about.name), std::string(about.summary),
                     standard_arguments(*command)};
    for (const Argument& argument : command->arguments()) {
      if (!argument.is_positional()) next.flags.push_back(argument);
    }
    all.push_back(std::move(next));
  }
  return all;
}

std::string subcommand_names(std::span<const Completable> all) {
  std::string names;
  for (const Completable& command : all.subspan(1)) {
    names += (names.empty() ? "" : " ") + command.name;
  }
  return names;
}

// A menu has room for the first clause. None of the shells minds what is left.
std::string menu_text(std::string_view help) {
  std::string text;
  for (const char c : help.substr(0, std::min(help.find(" ("), help.find_first_of(";:")))) {
    if (c == '[' || c == ']' || c == '\\') continue;
    text += c == '\'' ? "'\\''" : std::string(1, c);
  }
  return text;
}

std::string bash_case(const Completable& command, const std::string& subcommands) {
  std::string values;
  std::vector<std::string> flags;
  for (const Argument& flag : command.flags) {
    const std::vector<std::string> names = flag.spellings();
    flags.insert(flags.end(), names.begin(), names.end());
    if (flag.value_name.empty()) continue;
    values += fmt::format(
        "        {}) {} ;;\n", fmt::join(names, "|"),
        flag.takes_path() ? "return" : fmt::format("words='{}'", fmt::join(flag.choices, " ")));
  }
  return fmt::format(R"(    {})
      case $before in
{}        *) if [[ $word == -* ]]; then words='{}'; else {}; fi ;;
      esac ;;
)",
                     command.name.empty() ? "*" : command.name, values, fmt::join(flags, " "),
                     command.name.empty() ? fmt::format("words='{}'", subcommands) : "return");
}

std::string zsh_specifications(const Completable& command) {
  std::string text;
  for (const Argument& flag : command.flags) {
    std::string value;
    if (!flag.value_name.empty()) {
      const std::string choices =
          flag.choices.empty() ? " " : fmt::format("({})", fmt::join(flag.choices, " "));
      value = fmt::format(":{}:{}", flag.value_name.substr(0, flag.value_name.find(':')),
                          flag.takes_path() ? "_files" : choices);
    }
    for (const std::string& name : flag.spellings()) {
      text += fmt::format(" \\\n        '{}{}[{}]{}'", flag.is_repeatable ? "*" : "", name,
                          menu_text(flag.help), value);
    }
  }
  return text;
}

}  // namespace

// A function that returns with no words lets bash offer files.
std::string bash_completions(const Program& program) {
  const std::vector<Completable> all = completables_of(program);
  std::string cases;
  for (const Completable& command : std::span(all).subspan(1)) cases += bash_case(command, "");
  return fmt::format(R"script(_{0}() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} before=${{COMP_WORDS[COMP_CWORD - 1]}} command='' words
  ((COMP_CWORD == 1)) || command=${{COMP_WORDS[1]}}
  COMPREPLY=()
  case $command in
{1}{2}  esac
  compopt +o default 2>/dev/null
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}}
complete -o default -F _{0} {0}
)script",
                     program.name, cases, bash_case(all.front(), subcommand_names(all)));
}

std::string zsh_completions(const Program& program) {
  const std::vector<Completable> all = completables_of(program);
  std::string menu;
  std::string cases;
  for (const Completable& command : std::span(all).subspan(1)) {
    menu += fmt::format("  '{}:{}'\n", command.name, menu_text(command.summary));
    cases += fmt::format(
        "    {})\n      shift words\n      ((CURRENT--))\n      _arguments{} \\\n        "
        "'*:file:_files'\n      return ;;\n",
        command.name, zsh_specifications(command));
  }
  return fmt::format(R"(#compdef {}
local -a subcommands=(
{})
if ((CURRENT > 2)); then
  case $words[2] in
{}  esac
fi
_arguments{} \
        '1: :{{_describe command subcommands}}'
)",
                     program.name, menu, cases, zsh_specifications(all.front()));
}

std::string fish_completions(const Program& program) {
  const std::vector<Completable> all = completables_of(program);
  const std::string at_start = fmt::format("complete -c {} -n 'not __fish_seen_subcommand_from {}'",
                                           program.name, subcommand_names(all));
  std::string text;
  for (const Completable& command : all) {
    std::string start = at_start;
    if (!command.name.empty()) {
      text +=
          fmt::format("{} -f -a {} -d '{}'\n", at_start, command.name, menu_text(command.summary));
      start = fmt::format("complete -c {} -n '__fish_seen_subcommand_from {}'", program.name,
                          command.name);
    }
    for (const Argument& flag : command.flags) {
      text += start;
      for (const std::string& name : flag.spellings()) {
        text += name.starts_with("--") ? " -l " + name.substr(2) : " -s " + name.substr(1);
      }
      if (!flag.value_name.empty()) text += flag.takes_path() ? " -r -F" : " -x";
      if (!flag.choices.empty()) text += fmt::format(" -a '{}'", fmt::join(flag.choices, " "));
      text += fmt::format(" -d '{}'\n", menu_text(flag.help));
    }
  }
  return text;
}

}  // namespace kconv
