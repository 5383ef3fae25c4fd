#include "formats/jinja/printing.h"

#include <fmt/printf.h>

#include <algorithm>
#include <cmath>

namespace kconv::jinja {
namespace {

using Kind = Value::Kind;

std::string spell_float(double number) {
  const std::string text = fmt::format("{}", std::isnan(number) ? NAN : number);
  return text.find_first_of(".en") == kNowhere ? text + ".0" : text;
}

// `escape` gives a character's spelling, or nothing if it stands for itself.
template <class Escape>
Text quoted(const Text& text, char quote, Escape escape) {
  spend(text.size());
  std::string result(1, quote);
  for (std::string_view rest = text.bytes(); !rest.empty();) {
    const std::string_view before = rest;
    const char32_t character = take_character(rest);
    const size_t known = std::u32string_view(U"\n\r\t\\").find(character);
    if (known != kNowhere || character == static_cast<char32_t>(quote)) {
      result += {'\\', known != kNowhere ? "nrt\\"[known] : quote};
    } else if (const std::string spelling = escape(uint32_t{character}); !spelling.empty()) {
      result += spelling;
    } else {
      result += before.substr(0, before.size() - rest.size());
    }
  }
  return Text(result + quote, text.has_input());
}

Text repr_of(const Value& value) {
  if (!value.is_string()) return value.is_defined() ? text_of(value) : Text("Undefined");
  const Text& text = value.text();
  if (value.is(Kind::kMarkup)) return (Text("Markup(") += repr_of(text.part(0))) += ")";
  const char quote = text.find("'") != kNowhere && text.find("\"") == kNowhere ? '"' : '\'';
  return quoted(text, quote, [](uint32_t character) {
    if (is_printable(character)) return std::string();
    if (character <= 0xFF) return fmt::format("\\x{:02x}", character);
    return character <= 0xFFFF ? fmt::format("\\u{:04x}", character)
                               : fmt::format("\\U{:08x}", character);
  });
}

Text repeated_spaces(int64_t count) {
  spend(std::max<int64_t>(count, 0));
  return Text(std::string(std::max<int64_t>(count, 0), ' '));
}

class JsonPrinter {
 public:
  explicit JsonPrinter(const Arguments& arguments)
      : is_ascii_(arguments.get(0, "ensure_ascii").is_true()),
        sorts_keys_(arguments.get(3, "sort_keys").is_true()) {
    if (const Value indent = arguments.get(1, "indent"); !indent.is_missing()) {
      indent_ = indent.is_string() ? indent.text() : repeated_spaces(indent.integer());
      comma_ = Text(",");
    }
    if (const Value separators = arguments.get(2, "separators"); !separators.is_missing()) {
      const List both = separators.elements();
      if (both.size() != 2) refuse("tojson needs two separators");
      comma_ = both[0].text();
      colon_ = both[1].text();
    }
  }

  void add(const Value& value, size_t level, Text& out) const {
    if (!value.is_list() && !value.is(Kind::kDict)) {
      out += value.is_string() ? string_of(value.text()) : scalar_of(value);
      return;
    }
    List elements = value.elements();
    if (sorts_keys_ && !value.is_list()) std::stable_sort(elements.begin(), elements.end());
    out += value.is_list() ? "[" : "{";
    for (const Value& element : elements) {
      if (&element != elements.data()) out += comma_;
      break_line(level + 1, out);
      const Value* member = value.find(element);
      if (member != nullptr) {
        (out += string_of(element.is_string() ? element.text() : scalar_of(element))) += colon_;
      }
      add(member != nullptr ? *member : element, level + 1, out);
    }
    if (!elements.empty()) break_line(level, out);
    out += value.is_list() ? "]" : "}";
  }

 private:
  static Text scalar_of(const Value& value) {
    if (value.is(Kind::kNone)) return Text("null");
    if (!value.is_number()) value.refuse_as("something that JSON can hold");
    if (std::isnan(value.number())) return Text("NaN");
    if (std::isinf(value.number())) return Text(value.number() < 0 ? "-Infinity" : "Infinity");
    return text_of(value).lower();
  }

  Text string_of(const Text& text) const {
    return quoted(text, '"', [&](uint32_t character) -> std::string {
      if (character == '\b' || character == '\f') return character == '\b' ? "\\b" : "\\f";
      if (character >= ' ' && (character < 0x7F || !is_ascii_)) return "";
      if (character <= 0xFFFF) return fmt::format("\\u{:04x}", character);
      return fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (character >> 10),
                         0xDC00 + (character & 0x3FF));
    });
  }

  void break_line(size_t level, Text& out) const {
    if (!indent_) return;
    out += "\n";
    for (size_t i = 0; i < level; ++i) out += *indent_;
  }

  bool is_ascii_;
  bool sorts_keys_;
  std::optional<Text> indent_;
  Text comma_{", "};
  Text colon_{": "};
};

// `spec` is what lies between the % and the letter.
Text format_one(std::string_view spec, char letter, const Value& value) {
  if (spec.empty() && letter == 's') return text_of(value);
  if (spec.empty() && letter == 'r') return repr_of(value);
  const bool is_whole = std::string_view("dixX").find(letter) != kNowhere;
  if (spec.size() > 4 || (!is_whole && std::string_view("feg").find(letter) == kNowhere) ||
      !(std::abs(value.number()) < 1e18)) {
    refuse("the format %{:.8}{} is not supported", spec, letter);
  }
  const std::string pattern = fmt::format("%{}{}", spec, letter);
  try {
    if (!is_whole) return Text(fmt::sprintf(pattern, value.number()));
    return Text(fmt::sprintf(
        pattern, value.is_whole() ? value.integer() : static_cast<int64_t>(value.number())));
  } catch (const fmt::format_error&) {
    refuse("the format {} is not valid", pattern);
  }
}

}  // namespace

Text text_of(const Value& value) {
  const Nesting nesting;
  if (value.is_string()) return value.text().part(0);
  if (value.is_missing()) return Text(value.is_defined() ? "None" : "");
  if (value.is(Kind::kBool)) return Text(value.is_true() ? "True" : "False");
  if (value.is_whole()) return Text(std::to_string(value.integer()));
  if (value.is_number()) return Text(spell_float(value.number()));
  if (!value.is_list() && !value.is(Kind::kDict)) value.refuse_as("something that can be printed");
  const std::string_view brackets = value.is(Kind::kList) ? "[]" : (value.is_list() ? "()" : "{}");
  Text result(brackets.substr(0, 1));
  for (size_t i = 0; i < value.items().size(); ++i) {
    if (i != 0) result += !value.is_list() && i % 2 == 1 ? ": " : ", ";
    result += repr_of(value.items()[i]);
  }
  if (value.is(Kind::kTuple) && value.length() == 1) result += ",";
  return result += brackets.substr(1);
}

Text json_of(const Value& value, const Arguments& arguments) {
  Text result;
  JsonPrinter(arguments).add(value, 0, result);
  return result;
}

Text escaped(const Value& value) {
  Text text = text_of(value);
  if (value.is(Kind::kMarkup)) return text;
  for (const auto& [character, entity] :
       {std::pair{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}}) {
    text = text.replaced(character, Text(entity));
  }
  return text;
}

Text format_with_percent(const Text& pattern, const List& values) {
  const std::string_view bytes = pattern.bytes();
  Text result;
  size_t used = 0;
  size_t start = 0;
  for (size_t at = 0; (at = bytes.find('%', start)) != kNowhere;) {
    result += pattern.part(start, at - start);
    const size_t end = bytes.find_first_not_of("0123456789.+- ", ++at);
    if (end == kNowhere) refuse("a format ends at its %");
    if (bytes[end] != '%' && used == values.size()) refuse("a format has too few values");
    result += bytes[end] == '%'
                  ? pattern.part(end, 1)
                  : format_one(bytes.substr(at, end - at), bytes[end], values[used++]);
    start = end + 1;
  }
  if (used != values.size()) refuse("a format has too many values");
  return result += pattern.part(start);
}

Text format_with_braces(const Text& pattern, const Arguments& arguments) {
  const std::string_view bytes = pattern.bytes();
  Text result;
  size_t used = 0;
  size_t start = 0;
  for (size_t at = 0; (at = bytes.find_first_of("{}", start)) != kNowhere;) {
    const bool is_doubled = bytes.substr(at + 1).starts_with(bytes[at]);
    result += pattern.part(start, at - start + (is_doubled ? 1 : 0));
    const size_t end = is_doubled ? at + 1 : bytes.find('}', at);
    if (end == kNowhere || end == at) refuse("a format has a lone brace");
    start = end + 1;
    if (is_doubled) continue;
    const std::string_view field = bytes.substr(at + 1, end - at - 1);
    const size_t colon = std::min(field.find(':'), field.size());
    const std::string_view name = field.substr(0, colon);
    const size_t digit = name.size() == 1 ? std::string_view("0123456789").find(name) : kNowhere;
    const Value value =
        arguments.get(name.empty() ? used++ : digit, name, Value(List{}, Kind::kMethod));
    if (value.is(Kind::kMethod)) refuse("a format has no value for {{{:.80}}}", field);
    const std::string_view spec = colon + 1 < field.size() ? field.substr(colon + 1) : "s";
    result += format_one(spec.substr(0, spec.size() - 1), spec.back(), value);
  }
  return result += pattern.part(start);
}

}  // namespace kconv::jinja
