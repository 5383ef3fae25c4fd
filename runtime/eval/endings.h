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
  return {tokenizer.find_special("eos"), tokenizer.end_tokens()};
}

}  // namespace kconv
