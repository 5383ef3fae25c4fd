// Jinja's tests, as in "x is defined".
#include <map>

#include "formats/jinja/library.h"
#include "formats/jinja/operators.h"
#include "formats/jinja/printing.h"

namespace kconv::jinja {
namespace {

using Kind = Value::Kind;

// Python lets an undefined value be measured and looped over.
bool is_sequence(const Value& v) {
  return v.is_string() || v.is_list() || v.is(Kind::kDict) || !v.is_defined();
}

bool leaves(const Value& value, const Value& divisor, int64_t rest) {
  return apply_operator("%", value, divisor) == Value(rest);
}

bool is_in_case(const Value& value, bool is_upper) {
  const Text text = text_of(value);
  return text.upper().bytes() != text.lower().bytes() &&
         text.bytes() == (is_upper ? text.upper() : text.lower()).bytes();
}

}  // namespace

bool passes_test(std::string_view name, const Value& value, const Arguments& arguments) {
  using V = const Value&;
  static const std::map<std::string_view, bool (*)(V, V)> tests{
      {"boolean", [](V v, V) { return v.is(Kind::kBool); }},
      {"callable",
       [](V v, V) { return v.is(Kind::kFunction) || v.is(Kind::kMethod) || !v.is_defined(); }},
      {"defined", [](V v, V) { return v.is_defined(); }},
      {"divisibleby", [](V v, V other) { return leaves(v, other, 0); }},
      {"even", [](V v, V) { return leaves(v, int64_t{2}, 0); }},
      {"false", [](V v, V) { return v.is(Kind::kBool) && !v.is_true(); }},
      {"float", [](V v, V) { return v.is(Kind::kFloat); }},
      {"integer", [](V v, V) { return v.is(Kind::kInteger); }},
      {"iterable", [](V v, V) { return is_sequence(v) || v.is(Kind::kGenerator); }},
      {"lower", [](V v, V) { return is_in_case(v, false); }},
      {"mapping", [](V v, V) { return v.is(Kind::kDict); }},
      {"none", [](V v, V) { return v.is(Kind::kNone); }},
      {"number", [](V v, V) { return v.is_number(); }},
      {"odd", [](V v, V) { return leaves(v, int64_t{2}, 1); }},
      {"sameas", [](V v, V other) { return v.kind() == other.kind() && v == other; }},
      {"sequence", [](V v, V) { return is_sequence(v); }},
      {"string", [](V v, V) { return v.is_string(); }},
      {"true", [](V v, V) { return v.is(Kind::kBool) && v.is_true(); }},
      {"undefined", [](V v, V) { return !v.is_defined(); }},
      {"upper", [](V v, V) { return is_in_case(v, true); }},
  };
  static const std::map<std::string_view, std::string_view> comparisons{
      {"==", "=="},         {"eq", "=="}, {"equalto", "=="}, {"!=", "!="},
      {"ne", "!="},         {"<", "<"},   {"lt", "<"},       {"lessthan", "<"},
      {"<=", "<="},         {"le", "<="}, {">", ">"},        {"gt", ">"},
      {"greaterthan", ">"}, {">=", ">="}, {"ge", ">="},      {"in", "in"}};
  const Value other = arguments.get(0, "");
  if (const auto test = tests.find(name); test != tests.end()) return test->second(value, other);
  if (!comparisons.contains(name)) refuse("the test \"{:.80}\" is not supported", name);
  return apply_operator(comparisons.at(name), value, other).is_true();
}

}  // namespace kconv::jinja
