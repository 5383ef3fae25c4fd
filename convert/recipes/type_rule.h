#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "quant/codec.h"

struct pcre2_real_code_8;

namespace kconv {

// "REGEX=TYPE": tensors with a match anywhere in their name, in either case, get the type.
class TypeRule {
 public:
  // `origin` says where it was given, for errors that come later. Bad text is a usage error.
  TypeRule(std::string text, std::string origin);

  const std::string& text() const { return text_; }
  const std::string& origin() const { return origin_; }
  const Codec& type() const { return *type_; }
  bool matches(std::string_view name) const;

 private:
  std::string text_;
  std::string origin_;
  const Codec* type_;
  std::shared_ptr<pcre2_real_code_8> code_;
};

// The rules of a file, with white space between them. "#" starts a comment in place of a rule.
std::vector<TypeRule> parse_type_rules(std::string text, const std::string& path);

}  // namespace kconv
