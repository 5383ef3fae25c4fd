// Jinja as transformers sets it up for chat templates. A template reaches no file.
#pragma once

#include <map>

#include "formats/jinja/syntax.h"

namespace kconv::jinja {

using Variables = std::map<std::string, Value, std::less<>>;

// Both parsing and rendering throw TemplateError. Safe to share between threads.
class Template {
 public:
  explicit Template(std::string_view source) : root_(parse_template(source)) {}

  Text render(const Variables& variables) const;

 private:
  Node root_;
};

}  // namespace kconv::jinja
