// A chat on standard input and output.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace kconv {

// The next line that is not blank, or nothing at the end of input. A line that ends in a backslash
// goes on in the next. Prompts for it on a terminal.
std::optional<std::string> read_turn();

// Prints one reply as it comes, with its reasoning between <think> and </think>.
class ReplyPrinter {
 public:
  void print(std::string_view text, bool is_reasoning);
  // Ends the line.
  void finish();

 private:
  bool is_reasoning_ = false;
};

}  // namespace kconv
