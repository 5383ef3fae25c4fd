#include "tools/terminal/manual.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "formats/letter_case.h"

namespace kconv {
namespace {

constexpr std::string_view kClosingSections = R"(.SH SIZES
A SIZE is in bytes, or takes K, M, G or T. 48G and 48GB are powers of 1000, and 48GiB of 1024.
.SH EXIT STATUS
.IP 0
Success.
.IP 1
A check found a difference.
.IP 2
A bad flag, too little memory, or an output that may not be replaced.
.IP 3
Invalid or unsupported input.
.IP 4
No space, no permission, or another failure of I/O or of a resource.
.IP 70
A bug.
.IP 130
Interrupted. A conversion resumes when it is run again.
.SH SEE ALSO
.BR kconv (1),
.BR krun (1),
and the guides in
.IR share/doc/kconv .
)";

// Hyphens and quotes stay those of ASCII, so that commands can be copied.
std::string roff_text(std::string_view text) {
  std::string roff = text.starts_with('.') ? "\\&" : "";
  for (const char c : text) {
    switch (c) {
      case '\\':
        roff += "\\e";
        break;
      case '-':
        roff += "\\-";
        break;
      case '\'':
        roff += "\\(aq";
        break;
      default:
        roff += c;
    }
  }
  return roff;
}

std::string roff_usage(const Argument& argument, std::string_view names) {
  if (argument.is_positional()) return fmt::format("\\fI{}\\fR", roff_text(names));
  std::string flag = fmt::format("\\fB{}\\fR", roff_text(names));
  if (argument.value_name.empty()) return flag;
  return fmt::format("{} \\fI{}\\fR", flag, roff_text(argument.value_name));
}

std::string roff_synopsis(std::string_view program, const Command& command) {
  const std::string_view name = command.description().name;
  std::string roff = fmt::format("\\fB{}{}{}\\fR", program, name.empty() ? "" : " ", name);
  for (const Argument& argument : command.arguments()) {
    const std::string usage = roff_usage(argument, argument.spellings().front());
    if (argument.is_required) {
      roff += ' ' + usage;
    } else if (argument.is_positional()) {
      roff += " [" + usage + ']';
    }
  }
  return roff + " [\\fIOPTIONS\\fR]\n";
}

std::string roff_arguments(const std::vector<Argument>& arguments) {
  std::string roff;
  for (const Argument& argument : arguments) {
    const std::vector<std::string> names = argument.spellings();
    roff += fmt::format(
        ".TP\n{}\n{}.{}\n", roff_usage(argument, fmt::format("{}", fmt::join(names, ", "))),
        roff_text(argument.help), argument.is_repeatable ? " May be repeated." : "");
  }
  return roff;
}

}  // namespace

std::string manual_page(const Program& program, std::string_view version) {
  const std::string_view summary = program.summary;
  std::string roff = fmt::format(
      ".TH {} 1 \"\" \"kconv {}\" \"User Commands\"\n.nh\n.ad l\n.SH NAME\n{} \\- {}{}\n.SH "
      "SYNOPSIS\n",
      upper_case(program.name), version, program.name, lower_case(summary.substr(0, 1)),
      roff_text(summary.substr(1, summary.find('.') - 1)));
  Commands commands = program.make_commands();
  const std::string standard = roff_arguments(standard_arguments(*commands.front()));
  std::erase_if(commands, [](const auto& command) { return command->arguments().empty(); });
  for (const auto& command : commands) roff += roff_synopsis(program.name, *command) + ".br\n";
  roff += fmt::format(".SH DESCRIPTION\n{}\n{}.SH COMMANDS\n", roff_text(summary), standard);
  for (const auto& command : commands) {
    const auto& [name, about, example] = command->description();
    roff += fmt::format(".SS {}{}{}\n", program.name, name.empty() ? "" : " ", name);
    if (!about.empty()) roff += roff_text(about) + ".\n";
    roff += fmt::format(".IP\n.EX\n{} {}\n.EE\n{}", program.name, roff_text(example),
                        roff_arguments(command->arguments()));
  }
  return roff + std::string(kClosingSections);
}

}  // namespace kconv
