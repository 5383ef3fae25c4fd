#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "convert/regex.h"
#include "quant/codec.h"

namespace kconv {

// "REGEX=TYPE": tensors with a match anywhere in their name, in either case, get the type.
class TypeRule {
 public:
  // `origin` says where it was given, for errors that come later. Bad text is a usage error.
  TypeRule(std::string text, std::string origin, bool is_of_recipe = false);

  const std::string& text() const { return text_; }
  const std::string& origin() const { return origin_; }
  // It comes from a file or a target, and so may ask for a type that wants an imatrix without one.
  bool is_of_recipe() const { return is_of_recipe_; }
  const Codec& type() const { return *type_; }
  bool matches(std::string_view name) const;

 private:
  std::string text_;
  std::string origin_;
  bool is_of_recipe_;
  const Codec* type_;
  Regex regex_;
};

// The rules of a file, with white space between them. "#" starts a comment in place of a rule.
std::vector<TypeRule> parse_type_rules(const std::string& text, const std::string& path);

}  // namespace kconv
