#pragma once

#include "formats/jinja/value.h"

namespace kconv::jinja {

struct Lexeme {
  enum class Kind : uint8_t {
    kText,      // outside the tags
    kConstant,  // a string or a number
    kName,
    kSymbol,  // an operator, or one of {{ }} {% %}
    kEnd,
  };

  Kind kind;
  std::string_view spelling;  // of a name or a symbol
  Value value;                // of a text or a constant
  size_t line;
};

// With trim_blocks and lstrip_blocks, as transformers has them. The last is kEnd. `source` has only
// LF for its line ends, and must outlive the result.
std::vector<Lexeme> split_lexemes(std::string_view source);

}  // namespace kconv::jinja
