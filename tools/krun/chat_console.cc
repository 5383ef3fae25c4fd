#include "tools/krun/chat_console.h"

#include <unistd.h>

#include <cstdio>

#include "tools/terminal/output.h"
#include "tools/terminal/text_file.h"

namespace kconv {
namespace {

// Without its end. False once standard input has no more.
bool read_console_line(std::string& line) {
  static TextFile input;
  static std::string unread;
  static bool has_more = true;
  while (has_more && unread.find('\n') == std::string::npos) has_more = input.read_more(unread);
  if (unread.empty()) return false;
  line = unread.substr(0, unread.find('\n'));
  unread.erase(0, line.size() + 1);
  return true;
}

}  // namespace

std::optional<std::string> read_turn() {
  const bool is_terminal = ::isatty(STDIN_FILENO) != 0;
  std::string turn;
  const auto is_blank = [&] { return turn.find_first_not_of(" \t\n") == std::string::npos; };
  for (std::string line;;) {
    if (is_terminal) std::fputs(turn.empty() ? "> " : "  ", stderr);
    if (!read_console_line(line)) break;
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
