#include "tools/krun/chat_console.h"

#include <unistd.h>

#include <cstdio>
#include <iostream>

#include "tools/terminal/output.h"

namespace kconv {

std::optional<std::string> read_turn() {
  const bool is_terminal = ::isatty(STDIN_FILENO) != 0;
  std::string turn;
  const auto is_blank = [&] { return turn.find_first_not_of(" \t\n") == std::string::npos; };
  for (std::string line;;) {
    if (is_terminal) std::fputs(turn.empty() ? "> " : "  ", stderr);
    if (!std::getline(std::cin, line)) break;
    if (line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
    if (line.ends_with('\r')) line.pop_back();
    turn += line;
    if (line.ends_with('\\')) {
      turn.back() = '\n';
    } else if (is_blank()) {
      turn.clear();
    } else {
      return turn;
    }
  }
  if (is_terminal) std::fputs("\n", stderr);
  return is_blank() ? std::nullopt : std::optional(turn);
}

void ReplyPrinter::print(std::string_view text, bool is_reasoning) {
  if (is_reasoning != is_reasoning_) print_result(is_reasoning ? "<think>" : "</think>\n");
  is_reasoning_ = is_reasoning;
  print_generated(text);
}

void ReplyPrinter::finish() { print_result(is_reasoning_ ? "</think>\n" : "\n"); }

}  // namespace kconv
