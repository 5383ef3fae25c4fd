#pragma once

#include <array>
#include <functional>
#include <optional>

#include "formats/vocabulary/vocabulary.h"
#include "runtime/token.h"

namespace kconv {

using TokenFilter = std::function<bool(Token)>;

// Finds the tokens that are taken from a text whole, before it is cut into words.
class AddedTokens {
 public:
  // Some text, which may be empty, and the token that follows it, unless it is the last.
  struct Part {
    std::string_view text;
    std::optional<Token> token;
  };

  void add(Token id, std::string spelling, const TokenRules& rules);
  // Takes the leftmost token that `accepts`, the longest if there are several, and so on.
  std::vector<Part> split(std::string_view text, const TokenFilter& accepts) const;

 private:
  struct Entry {
    Token id;
    std::string spelling;
    TokenRules rules;
  };

  std::array<std::vector<Entry>, 256> by_first_byte_;  // longest first
};

}  // namespace kconv
