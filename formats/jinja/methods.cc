// The methods of Python's strings, dicts and lists.
#include <algorithm>
#include <map>

#include "formats/jinja/library.h"
#include "formats/jinja/operators.h"
#include "formats/jinja/printing.h"

namespace kconv::jinja {
namespace {

using Kind = Value::Kind;
using Methods = std::map<std::string_view, Value (*)(const Value&, const Arguments&)>;

// What the second and third arguments leave of a string.
Value bounded(const Value& string, const Arguments& a) {
  if (a.positional.size() < 2) return string;
  return slice_of(string, a.positional[1], a.get(2, "", nullptr), nullptr);
}

template <bool kIsStart>
Value has_affix(const Value& string, const Arguments& a) {
  const Value part = bounded(string, a);
  const Value wanted = a.get(0, "");
  const List choices = wanted.is(Kind::kTuple) ? wanted.elements() : List{wanted};
  return std::ranges::any_of(choices, [&](const Value& affix) {
    spend(affix.text().size());
    return kIsStart ? part.text().bytes().starts_with(affix.text().bytes())
                    : part.text().bytes().ends_with(affix.text().bytes());
  });
}

template <bool kIsStart>
Value without_affix(const Value& string, const Arguments& a) {
  const size_t size = has_affix<kIsStart>(string, a).is_true() ? a.get(0, "").text().size() : 0;
  return string.text().part(kIsStart ? size : 0, string.text().size() - size);
}

template <bool kLeft, bool kRight>
Value strip(const Value& string, const Arguments& a) {
  return string.text().stripped(kLeft, kRight, a.string(0, ""));
}

template <bool (*kHolds)(char32_t)>
Value consists_of(const Value& string, const Arguments& /*a*/) {
  spend(string.text().size());
  for (std::string_view rest = string.text().bytes(); !rest.empty();) {
    if (!kHolds(take_character(rest))) return false;
  }
  return string.is_true();
}

Value split(const Value& string, const Arguments& a) {
  return Value(
      string.text().split(a.string(0, "sep"), a.get(1, "maxsplit", int64_t{-1}).integer()));
}

Value reversed(const Value& sequence) { return slice_of(sequence, nullptr, nullptr, int64_t{-1}); }

Value split_from_right(const Value& string, const Arguments& a) {
  const Value separator = a.get(0, "sep", nullptr);
  List parts = split(reversed(string), {{separator.is_missing() ? separator : reversed(separator),
                                         a.get(1, "maxsplit", int64_t{-1})}})
                   .items();
  std::ranges::transform(parts, parts.begin(), reversed);
  return reversed(parts);
}

Value find_in_string(const Value& string, const Arguments& a) {
  const Value part = bounded(string, a);
  const size_t at = part.text().find(a.get(0, "").text().bytes());
  if (at == kNowhere) return int64_t{-1};
  const size_t skipped =
      a.positional.size() < 2 ? 0 : slice_of(string, nullptr, a.positional[1], nullptr).length();
  return static_cast<int64_t>(skipped + count_characters(part.text().bytes().substr(0, at)));
}

Value find_from_right(const Value& string, const Arguments& a) {
  if (a.positional.size() != 1) refuse("rfind is supported only with one argument");
  const List parts = split_from_right(string, {{a.positional[0], int64_t{1}}}).items();
  return parts.size() == 1 ? -1 : static_cast<int64_t>(parts[0].length());
}

Value title(const Value& string, const Arguments& /*a*/) {
  Text result;
  bool is_in_word = false;
  for (const Text& character : string.text().characters()) {
    result += is_in_word ? character.lower() : character.upper();
    is_in_word = character.lower().bytes() != character.upper().bytes();
  }
  return result;
}

Value partition(const Value& string, const Arguments& a) {
  const Value separator = a.get(0, "").text();
  const List parts = split(string, {{separator, int64_t{1}}}).items();
  if (parts.size() == 1) return {List{string, Text(), Text()}, Kind::kTuple};
  return {List{parts[0], separator, parts[1]}, Kind::kTuple};
}

const Methods& string_methods() {
  using A = const Arguments&;
  static const Methods methods{
      {"capitalize", [](const Value& s, A) -> Value { return s.text().capitalized(); }},
      {"count",
       [](const Value& s, A a) -> Value {
         return static_cast<int64_t>(split(bounded(s, a), {{a.get(0, "").text()}}).length() - 1);
       }},
      {"endswith", has_affix<false>},
      {"find", find_in_string},
      {"format", [](const Value& s, A a) -> Value { return format_with_braces(s.text(), a); }},
      {"isalpha", consists_of<is_alpha>},
      {"isdigit", consists_of<is_digit>},
      {"isspace", consists_of<is_space>},
      {"join",
       [](const Value& s, A a) -> Value {
         const List items = a.get(0, "").elements();
         for (const Value& item : items) item.text();
         return joined(items, s.text());
       }},
      {"lower", [](const Value& s, A) -> Value { return s.text().lower(); }},
      {"lstrip", strip<true, false>},
      {"partition", partition},
      {"removeprefix", without_affix<true>},
      {"removesuffix", without_affix<false>},
      {"replace",
       [](const Value& s, A a) -> Value {
         return s.text().replaced(a.get(0, "").text().bytes(), a.get(1, "").text(),
                                  a.get(2, "count", int64_t{-1}).integer());
       }},
      {"rfind", find_from_right},
      {"rsplit", split_from_right},
      {"rstrip", strip<false, true>},
      {"split", split},
      {"splitlines",
       [](const Value& s, A a) { return Value(s.text().lines(a.get(0, "keepends").is_true())); }},
      {"startswith", has_affix<true>},
      {"strip", strip<true, true>},
      {"title", title},
      {"upper", [](const Value& s, A) -> Value { return s.text().upper(); }},
  };
  return methods;
}

const Methods& dict_methods() {
  using A = const Arguments&;
  static const Methods methods{
      {"copy", [](const Value& d, A) { return d; }},
      {"get",
       [](const Value& d, A a) {
         const Value* found = d.find(a.get(0, ""));
         return found != nullptr ? *found : a.get(1, "", nullptr);
       }},
      {"items", [](const Value& d, A) -> Value { return pairs_of(d); }},
      {"keys", [](const Value& d, A) -> Value { return d.elements(); }},
      {"values",
       [](const Value& d, A) -> Value {
         List values = pairs_of(d);
         for (Value& pair : values) pair = Value(pair.items()[1]);
         return values;
       }},
  };
  return methods;
}

const Methods& list_methods() {
  using A = const Arguments&;
  static const Methods methods{
      {"count",
       [](const Value& l, A a) -> Value {
         return int64_t{std::ranges::count(l.items(), a.get(0, ""))};
       }},
      {"index",
       [](const Value& l, A a) -> Value {
         const auto found = std::ranges::find(l.items(), a.get(0, ""));
         if (found == l.items().end()) refuse("a list lacks the item that is looked for");
         return int64_t{found - l.items().begin()};
       }},
  };
  return methods;
}

const Methods* methods_of(const Value& object) {
  if (object.is_string()) return &string_methods();
  if (object.is_list()) return &list_methods();
  return object.is(Kind::kDict) ? &dict_methods() : nullptr;
}

}  // namespace

bool has_method(const Value& object, std::string_view name) {
  const Methods* methods = methods_of(object);
  return methods != nullptr && methods->contains(name);
}

Value call_method(const Value& object, std::string_view name, const Arguments& arguments) {
  return methods_of(object)->at(name)(object, arguments);
}

Text joined(const List& items, const Text& separator) {
  Text result;
  for (const Value& item : items) {
    if (&item != items.data()) result += separator;
    result += text_of(item);
  }
  return result;
}

List pairs_of(const Value& dict) {
  if (!dict.is(Kind::kDict)) dict.refuse_as("a dict");
  List pairs;
  for (size_t i = 0; i < dict.items().size(); i += 2) {
    pairs.emplace_back(List{dict.items()[i], dict.items()[i + 1]}, Kind::kTuple);
  }
  return pairs;
}

}  // namespace kconv::jinja
