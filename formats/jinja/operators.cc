#include "formats/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "formats/jinja/library.h"
#include "formats/jinja/printing.h"

namespace kconv::jinja {
namespace {

using Kind = Value::Kind;

bool contains(const Value& container, const Value& item) {
  if (container.is_string()) return container.text().find(item.text().bytes()) != kNowhere;
  const List elements = container.elements();
  return std::ranges::find(elements, item) != elements.end();
}

Value concatenate(const Value& left, const Value& right) {
  if (left.is_string()) {
    if (!right.is_string()) right.refuse_as("a string");
    if (left.is(Kind::kString) && right.is(Kind::kString)) return text_of(left) += right.text();
    return {escaped(left) += escaped(right), Kind::kMarkup};
  }
  if (left.kind() != right.kind()) right.refuse_as("a sequence of the same kind");
  List items = left.items();
  items.insert(items.end(), right.items().begin(), right.items().end());
  return {std::move(items), left.kind()};
}

Value repeat(const Value& sequence, int64_t times) {
  Text text;
  List items;
  for (int64_t i = 0; i < times && sequence.is_true(); ++i) {
    if (sequence.is_string()) {
      text += sequence.text();
    } else {
      std::ranges::copy(sequence.elements(), std::back_inserter(items));
    }
  }
  return sequence.is_string() ? Value(text, sequence.kind()) : Value(items, sequence.kind());
}

int64_t compute_whole(std::string_view name, int64_t a, int64_t b) {
  int64_t result = 1;
  bool overflows = false;
  if (name == "+") overflows = __builtin_add_overflow(a, b, &result);
  if (name == "-") overflows = __builtin_sub_overflow(a, b, &result);
  if (name == "*") overflows = __builtin_mul_overflow(a, b, &result);
  for (int64_t i = 0; name == "**" && i < b && !overflows; ++i) {
    spend(kStepBytes);
    overflows = __builtin_mul_overflow(result, a, &result);
  }
  if (overflows || a == INT64_MIN) refuse("an integer needs more than 64 bits");
  if (name != "//" && name != "%") return result;
  const bool rounds_down = a % b != 0 && (a < 0) != (b < 0);
  return name == "%" ? a % b + (rounds_down ? b : 0) : a / b - (rounds_down ? 1 : 0);
}

Value compute(std::string_view name, const Value& left, const Value& right) {
  const double a = left.number();
  const double b = right.number();
  if (b == 0 && (name == "/" || name == "//" || name == "%")) refuse("it divides by zero");
  if (left.is_whole() && right.is_whole() && name != "/" && (name != "**" || b >= 0)) {
    return compute_whole(name, left.integer(), right.integer());
  }
  if (name == "+" || name == "-") return name == "+" ? a + b : a - b;
  if (name == "*" || name == "/") return name == "*" ? a * b : a / b;
  if (name == "**") return std::pow(a, b);
  double rest = std::fmod(a, b);
  if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
  return name == "%" ? rest : std::round((a - rest) / b);
}

Value member_of(const Value& object, const Value& key) {
  if (!object.is_defined()) object.refuse_as("an object");
  const Value* found = object.find(key);
  return found != nullptr ? *found
                          : Value::undefined(key.is_string() ? key.text().bytes() : "item");
}

}  // namespace

Value apply_operator(std::string_view name, const Value& left, const Value& right) {
  if (name == "==" || name == "!=") return (left == right) == (name == "==");
  if (name == "in" || name == "not in") return contains(right, left) == (name == "in");
  if (name.starts_with('<')) return left < right || (name == "<=" && left == right);
  if (name.starts_with('>')) return right < left || (name == ">=" && left == right);
  if (name == "~") return text_of(left) += text_of(right);
  const auto is_sequence = [](const Value& value) { return value.is_string() || value.is_list(); };
  if (name == "+" && is_sequence(left)) return concatenate(left, right);
  if (name == "*" && is_sequence(left)) return repeat(left, right.integer());
  if (name == "*" && is_sequence(right)) return repeat(right, left.integer());
  if (name == "%" && left.is_string()) {
    return format_with_percent(left.text(), right.is(Kind::kTuple) ? right.items() : List{right});
  }
  return compute(name, left, right);
}

Value attribute_of(const Value& object, std::string_view name) {
  if (has_method(object, name)) return {List{object, Text(name)}, Kind::kMethod};
  return member_of(object, Text(name));
}

Value item_of(const Value& object, const Value& key) {
  if (key.is_string() && object.find(key) == nullptr) {
    return attribute_of(object, key.text().bytes());
  }
  if (!key.is_whole() || (!object.is_list() && !object.is_string())) return member_of(object, key);
  const auto length = static_cast<int64_t>(object.length());
  const int64_t index = key.integer() + (key.integer() < 0 ? length : 0);
  if (index < 0 || index >= length) return Value::undefined("item");
  return object.is_list() ? object.items()[index] : slice_of(object, index, index + 1, nullptr);
}

Value slice_of(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!object.is_list() && !object.is_string()) object.refuse_as("a sequence");
  const auto length = static_cast<int64_t>(object.length());
  const int64_t stride =
      step.is(Kind::kNone) ? 1 : std::clamp(step.integer(), -length - 1, length + 1);
  if (stride == 0) refuse("a slice's step is zero");
  const int64_t least = stride < 0 ? -1 : 0;
  const auto place = [&](const Value& bound, bool is_low) {
    if (bound.is(Kind::kNone)) return is_low ? least : least + length;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? length : 0), least, least + length);
  };
  const int64_t first = place(start, stride > 0);
  const int64_t end = place(stop, stride < 0);
  if (object.is_string() && stride == 1) {
    const auto offset_of = [&](int64_t index) {
      std::string_view rest = object.text().bytes();
      for (int64_t i = 0; i < index; ++i) take_character(rest);
      return object.text().size() - rest.size();
    };
    const size_t offset = offset_of(first);
    return {object.text().part(offset, offset_of(std::max(first, end)) - offset), object.kind()};
  }
  const List all = object.elements();
  List items;
  for (int64_t i = first; stride > 0 ? i < end : i > end; i += stride) items.push_back(all[i]);
  return object.is_list() ? Value(items, object.kind()) : Value(joined(items, {}), object.kind());
}

}  // namespace kconv::jinja
