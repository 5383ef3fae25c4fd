// Jinja's filters, and transformers' tojson.
#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "formats/jinja/library.h"
#include "formats/jinja/operators.h"
#include "formats/jinja/printing.h"
#include "formats/vocabulary/plain_text.h"

namespace kconv::jinja {
namespace {

using Kind = Value::Kind;

// Empty unless all of the text is the number.
template <class Number>
std::optional<Number> read_number(const Value& string) {
  const Text text = string.text().stripped(true, true);
  const std::string_view digits = text.bytes().substr(text.bytes().starts_with('+') ? 1 : 0);
  Number number = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number);
  return error == std::errc() && end == digits.end() ? std::optional(number) : std::nullopt;
}

Value to_float(const Value& value, const Arguments& a) {
  if (value.is_number() || !value.is_defined()) return value.number();
  const std::optional<double> read = value.is_string() ? read_number<double>(value) : std::nullopt;
  return read ? *read : a.get(0, "default", 0.0);
}

Value to_integer(const Value& value, const Arguments& a) {
  if (a.get(1, "base").is_defined()) refuse("int is supported only in base 10");
  if (value.is_whole()) return value.integer();
  if (const auto read = value.is_string() ? read_number<int64_t>(value) : std::nullopt) {
    return *read;
  }
  const double real = to_float(value, {{double{NAN}}}).number();
  if (std::isnan(real)) return a.get(0, "default", int64_t{0});
  if (std::abs(real) >= 0x1p63) refuse("an integer needs more than 64 bits");
  return static_cast<int64_t>(real);
}

Value rounded(const Value& value, const Arguments& a) {
  const int64_t digits = a.get(0, "precision", int64_t{0}).integer();
  const std::string_view method = a.string(1, "method").value_or("common");
  if (digits < 0 || digits > 30) refuse("round is supported only to 0 to 30 digits");
  if (method != "common") {
    const double scale = std::pow(10.0, digits);
    const double scaled = value.number() * scale;
    return (method == "ceil" ? std::ceil(scaled) : std::floor(scaled)) / scale;
  }
  return value.is_whole() ? value
                          : to_float(Text(fmt::format("{:.{}f}", value.number(), digits)), {});
}

// `path` is an index, or names and indices with dots between. Nothing stands for the value itself.
Value follow_path(Value value, const Value& path) {
  if (!path.is_string()) return path.is_missing() ? value : item_of(value, path);
  if (path.text().find(",") != kNowhere) refuse("several attributes at once are not supported");
  for (const Text& name : path.text().split(".")) {
    const std::optional<int64_t> index = read_number<int64_t>(name);
    value = item_of(value, index ? Value(*index) : Value(name));
  }
  return value;
}

List follow_paths(const Value& sequence, const Value& path) {
  List items = sequence.elements();
  for (Value& item : items) item = follow_path(item, path);
  return items;
}

struct Keyed {
  Value key;
  Value item;
  bool operator<(const Keyed& other) const { return key < other.key; }
};

std::vector<Keyed> with_keys(const List& items, const Value& keeps_case, const Value& path) {
  std::vector<Keyed> keyed;
  for (const Value& item : items) {
    const Value key = follow_path(item, path);
    keyed.push_back({key.is_string() && !keeps_case.is_true() ? key.text().lower() : key, item});
  }
  return keyed;
}

Value sorted(std::vector<Keyed> keyed, const Value& is_reversed) {
  std::ranges::stable_sort(keyed, [&](const Keyed& a, const Keyed& b) {
    return a.key != b.key && (is_reversed.is_true() ? b < a : a < b);
  });
  List items;
  for (const Keyed& each : keyed) items.push_back(each.item);
  return items;
}

Value sort_list(const Value& list, const Arguments& a) {
  return sorted(with_keys(list.elements(), a.get(1, "case_sensitive"), a.get(2, "attribute")),
                a.get(0, "reverse"));
}

Value sort_dict(const Value& dict, const Arguments& a) {
  const int64_t by = a.string(1, "by") == "value" ? 1 : 0;
  return sorted(with_keys(pairs_of(dict), a.get(0, "case_sensitive"), by), a.get(2, "reverse"));
}

template <bool kIsLeast>
Value extreme(const Value& list, const Arguments& a) {
  const auto keyed = with_keys(list.elements(), a.get(0, "case_sensitive"), a.get(1, "attribute"));
  if (keyed.empty()) return {};
  return (kIsLeast ? std::min_element(keyed.begin(), keyed.end())
                   : std::max_element(keyed.begin(), keyed.end()))
      ->item;
}

Value unique(const Value& list, const Arguments& a) {
  List keys;
  List items;
  for (const auto& [key, item] :
       with_keys(list.elements(), a.get(0, "case_sensitive"), a.get(1, "attribute"))) {
    if (std::ranges::find(keys, key) != keys.end()) continue;
    keys.push_back(key);
    items.push_back(item);
  }
  return {items, Kind::kGenerator};
}

// Jinja takes anything false for an empty list here.
List elements_or_none(const Value& list) { return list.is_true() ? list.elements() : List(); }

template <bool kKeeps, size_t kPaths>
Value select(const Value& list, const Arguments& a) {
  const std::optional<std::string_view> test = a.string(kPaths, "");
  List items = elements_or_none(list);
  std::erase_if(items, [&](const Value& item) {
    const Value judged = kPaths == 0 ? item : follow_path(item, a.get(0, ""));
    return (test ? passes_test(*test, judged, a.after(kPaths + 1)) : judged.is_true()) != kKeeps;
  });
  return {items, Kind::kGenerator};
}

Value map(const Value& list, const Arguments& a) {
  List items = elements_or_none(list);
  for (Value& item : items) {
    if (const std::optional<std::string_view> filter = a.string(0, "")) {
      item = apply_filter(*filter, item, a.after(1));
      continue;
    }
    item = follow_path(item, a.get(0, "attribute"));
    if (!item.is_defined() && !a.get(0, "default").is_missing()) item = a.get(0, "default");
  }
  return {items, Kind::kGenerator};
}

Value sum(const Value& list, const Arguments& a) {
  Value total = a.get(1, "start", int64_t{0});
  for (const Value& item : follow_paths(list, a.get(0, "attribute"))) {
    total = apply_operator("+", total, item);
  }
  return total;
}

Value indent(const Value& string, const Arguments& a) {
  const Value width = a.get(0, "width", int64_t{4});
  const Text margin = (width.is_string() ? width : apply_operator("*", Text(" "), width)).text();
  const std::vector<Text> lines = (string.text().part(0) += "\n").lines();
  Text result = a.get(1, "first").is_true() ? margin : Text();
  for (const Text& line : lines) {
    if (&line != lines.data()) {
      result += "\n";
      if (line.size() != 0 || a.get(2, "blank").is_true()) result += margin;
    }
    result += line;
  }
  return result;
}

// Unlike Python's method, it takes no apostrophe or digit for the end of a word.
Value title_words(const Value& value, const Arguments& /*a*/) {
  Text result;
  bool is_in_word = false;
  for (const Text& character : text_of(value).characters()) {
    result += is_in_word ? character.lower() : character.upper();
    is_in_word = character.stripped(true, true).stripped(true, true, "-({[<").size() != 0;
  }
  return result;
}

Value or_default(const Value& value, const Arguments& a) {
  const bool is_kept = a.get(1, "boolean").is_true() ? value.is_true() : value.is_defined();
  return is_kept ? value : a.get(0, "default_value", Text());
}

Value length(const Value& value, const Arguments& /*a*/) {
  return static_cast<int64_t>(value.length());
}

Value escape(const Value& value, const Arguments& /*a*/) { return {escaped(value), Kind::kMarkup}; }

}  // namespace

Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments) {
  using V = const Value&;
  using A = const Arguments&;
  static const std::map<std::string_view, Value (*)(V, A)> filters{
      {"abs", [](V v, A) { return apply_operator(v.number() < 0 ? "-" : "+", int64_t{0}, v); }},
      {"capitalize", [](V v, A) -> Value { return text_of(v).capitalized(); }},
      {"count", length},
      {"d", or_default},
      {"default", or_default},
      {"dictsort", sort_dict},
      {"e", escape},
      {"escape", escape},
      {"first", [](V v, A) { return v.first(); }},
      {"float", to_float},
      {"format", [](V v, A a) -> Value { return format_with_percent(text_of(v), a.positional); }},
      {"indent", indent},
      {"int", to_integer},
      {"items",
       [](V v, A) -> Value { return {v.is_defined() ? pairs_of(v) : List(), Kind::kGenerator}; }},
      {"join",
       [](V v, A a) -> Value {
         return joined(follow_paths(v, a.get(1, "attribute")), text_of(a.get(0, "d")));
       }},
      {"last", [](V v, A) { return item_of(v.is_string() ? v : v.elements(), int64_t{-1}); }},
      {"length", length},
      {"list", [](V v, A) -> Value { return v.elements(); }},
      {"lower", [](V v, A) -> Value { return text_of(v).lower(); }},
      {"map", map},
      {"max", extreme<false>},
      {"min", extreme<true>},
      {"reject", select<false, 0>},
      {"rejectattr", select<false, 1>},
      {"replace",
       [](V v, A a) -> Value {
         const Value most = a.get(2, "count");
         return text_of(v).replaced(text_of(a.get(0, "old")).bytes(), text_of(a.get(1, "new")),
                                    most.is_missing() ? -1 : most.integer());
       }},
      {"reverse",
       [](V v, A) {
         return slice_of(v.is_string() ? v : v.elements(), nullptr, nullptr, int64_t{-1});
       }},
      {"round", rounded},
      {"safe", [](V v, A) -> Value { return {text_of(v), Kind::kMarkup}; }},
      {"select", select<true, 0>},
      {"selectattr", select<true, 1>},
      {"sort", sort_list},
      {"string", [](V v, A) -> Value { return v.is_string() ? v : text_of(v); }},
      {"sum", sum},
      {"title", title_words},
      {"tojson", [](V v, A a) -> Value { return json_of(v, a); }},
      {"trim",
       [](V v, A a) -> Value { return text_of(v).stripped(true, true, a.string(0, "chars")); }},
      {"unique", unique},
      {"upper", [](V v, A) -> Value { return text_of(v).upper(); }},
  };
  const Nesting nesting;
  const auto filter = filters.find(name);
  if (filter == filters.end()) refuse("the filter \"{:.80}\" is not supported", name);
  Value result = filter->second(value, arguments);
  const bool stays_safe =
      value.is(Kind::kMarkup) && has_word("capitalize indent lower trim upper", name);
  return stays_safe ? Value(result.text(), Kind::kMarkup) : result;
}

}  // namespace kconv::jinja
