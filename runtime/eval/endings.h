#pragma once

#include <set>

#include "formats/io/path.h"
#include "runtime/tokenizer/tokenizer.h"

namespace kconv {

// Where a model's prompts and replies end, which no score on a text shows.
struct Endings {
  std::optional<Token> eos;
  std::set<Token> all;
  bool adds_eos = false;  // to every prompt
  // A GGUF may name fewer end tokens than its checkpoint, so only a checkpoint is sure to have all.
  bool has_all = false;
};

inline Endings endings_of(const Tokenizer& tokenizer) {
  return {tokenizer.find_special("eos"), tokenizer.end_tokens(), tokenizer.vocabulary().adds_eos,
          file_name(tokenizer.origin()) == "config.json"};
}

}  // namespace kconv
