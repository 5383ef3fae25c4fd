#pragma once

#include <set>

#include "runtime/tokenizer/tokenizer.h"

namespace kconv {

// Where a model's replies end, which no score on a text shows.
struct Endings {
  std::optional<Token> eos;
  std::set<Token> all;
};

inline Endings endings_of(const Tokenizer& tokenizer) {
  Endings endings{tokenizer.find_special("eos")};
  for (Token token = 0; token < tokenizer.vocabulary().tokens.size(); ++token) {
    if (tokenizer.ends_generation(token)) endings.all.insert(token);
  }
  return endings;
}

}  // namespace kconv
