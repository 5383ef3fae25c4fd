#include "formats/jinja/value.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "formats/json.h"

namespace kconv::jinja {
namespace {

constexpr std::array kKindNames{"undefined", "none",     "a boolean",   "an integer", "a float",
                                "a string",  "a string", "a list",      "a tuple",    "a generator",
                                "a dict",    "a method", "a namespace", "a function"};

size_t place_of_member(const List& members, const Value& key) {
  size_t at = 0;
  while (at < members.size() && members[at] != key) at += 2;
  return at;
}

const Value* argument_at(const Arguments& arguments, size_t place, std::string_view name) {
  if (place < arguments.positional.size()) return &arguments.positional[place];
  const size_t at = place_of_member(arguments.named, Text(name));
  return at < arguments.named.size() ? &arguments.named[at + 1] : nullptr;
}

}  // namespace

Value::Value(Text text, Kind kind)
    : kind_(kind), data_(std::make_shared<const Text>(std::move(text))) {
  spend(sizeof(Text));
}

Value::Value(List items, Kind kind) : kind_(kind) {
  spend(kStepBytes * (1 + items.size()));
  for (const Value& item : items) depth_ = std::max<uint16_t>(depth_, item.depth_ + 1);
  if (depth_ > kMostDepth) refuse("it nests more than {} deep", kMostDepth);
  data_ = std::make_shared<List>(std::move(items));
}

Value Value::of(const Json& json) {
  const std::string& spelling = json.text();
  if (json.is_null()) return nullptr;
  if (json.is_string()) return Text(spelling, true);
  if (const std::optional<bool> flag = json.boolean()) return *flag;
  if (const std::optional<double> real = json.number()) {
    int64_t whole = 0;
    const char* end = spelling.data() + spelling.size();
    const std::from_chars_result read = std::from_chars(spelling.data(), end, whole);
    return read.ec == std::errc() && read.ptr == end ? Value(whole) : Value(*real);
  }
  List items;
  for (size_t i = 0; i < json.items().size(); ++i) {
    if (json.is_object()) {
      set_member(items, Text(json.keys()[i], true), of(json.items()[i]));
    } else {
      items.push_back(of(json.items()[i]));
    }
  }
  return {std::move(items), json.is_object() ? Kind::kDict : Kind::kList};
}

bool Value::is_true() const {
  if (is_number()) return number() != 0;
  return is_string() ? text().size() != 0
                     : !is_missing() && !((is_list() || is(Kind::kDict)) && items().empty());
}

std::string_view Value::undefined_name() const {
  const auto* name = std::get_if<std::shared_ptr<const Text>>(&data_);
  return name != nullptr ? (*name)->bytes() : "a value";
}

void Value::refuse_as(std::string_view wanted) const {
  if (!is_defined()) refuse("\"{:.80}\" is undefined", undefined_name());
  refuse("{} is needed, not {}", wanted, kKindNames.at(static_cast<size_t>(kind_)));
}

int64_t Value::integer() const {
  if (!is_whole()) refuse_as("an integer");
  return std::get<int64_t>(data_);
}

double Value::number() const {
  if (!is_number()) refuse_as("a number");
  return is_whole() ? static_cast<double>(integer()) : std::get<double>(data_);
}

const Text& Value::text() const {
  if (!is_string()) refuse_as("a string");
  return *std::get<std::shared_ptr<const Text>>(data_);
}

const List& Value::items() const {
  const auto* list = std::get_if<std::shared_ptr<List>>(&data_);
  if (list == nullptr && !is(Kind::kNamespace)) refuse_as("a list");
  return list != nullptr ? **list : attributes();
}

List& Value::attributes() const {
  if (!is(Kind::kNamespace)) refuse_as("a namespace");
  return *std::get<List*>(data_);
}

const Function& Value::function() const {
  if (!is_defined()) {
    refuse("it calls \"{:.80}\", which is undefined or not supported", undefined_name());
  }
  if (!is(Kind::kFunction)) refuse_as("a function");
  return *std::get<const Function*>(data_);
}

List Value::elements() const {
  if (!is_defined()) return {};
  if (is_string()) return Value(text().characters()).items();
  if (!is_list() && !is(Kind::kGenerator) && !is(Kind::kDict)) refuse_as("a list");
  spend(kStepBytes * items().size());
  if (is(Kind::kGenerator)) return std::exchange(*std::get<std::shared_ptr<List>>(data_), {});
  List result;
  for (size_t i = 0; i < items().size(); i += is(Kind::kDict) ? 2 : 1) result.push_back(items()[i]);
  return result;
}

Value Value::first() const {
  if (is_string()) return Value(text().part(0, 4).characters()).first();
  List rest = elements();
  if (rest.empty()) return {};
  Value result = rest.front();
  if (is(Kind::kGenerator)) {
    std::get<std::shared_ptr<List>>(data_)->assign(rest.begin() + 1, rest.end());
  }
  return result;
}

size_t Value::length() const {
  if (!is_defined()) return 0;
  if (is_string()) return count_characters(text().bytes());
  if (!is_list() && !is(Kind::kDict)) refuse_as("something with a length");
  return items().size() / (is_list() ? 1 : 2);
}

const Value* Value::find(const Value& key) const {
  if (!is(Kind::kDict) && !is(Kind::kNamespace)) return nullptr;
  const size_t at = place_of_member(items(), key);
  return at < items().size() ? &items()[at + 1] : nullptr;
}

bool Value::operator==(const Value& other) const {
  spend(kStepBytes / 4);
  if (is_whole() && other.is_whole()) return integer() == other.integer();
  if (is_number() && other.is_number()) return number() == other.number();
  if (is_string() && other.is_string()) {
    if (text().size() == other.text().size()) spend(text().size());
    return text().bytes() == other.text().bytes();
  }
  if (kind_ != other.kind_) return false;
  if (is_missing()) return true;
  if (is_list()) return items() == other.items();
  if (!is(Kind::kDict)) return data_ == other.data_;
  for (size_t i = 0; i < items().size(); i += 2) {
    const Value* theirs = other.find(items()[i]);
    if (theirs == nullptr || *theirs != items()[i + 1]) return false;
  }
  return length() == other.length();
}

bool Value::operator<(const Value& other) const {
  spend(kStepBytes / 4);
  if (is_string()) {
    spend(std::min(text().size(), other.text().size()));
    return text().bytes() < other.text().bytes();
  }
  if (is_list() && kind_ == other.kind_) {
    const auto [mine, theirs] = std::ranges::mismatch(items(), other.items());
    return theirs != other.items().end() && (mine == items().end() || *mine < *theirs);
  }
  return is_whole() && other.is_whole() ? integer() < other.integer() : number() < other.number();
}

void set_member(List& members, const Value& key, Value value) {
  const size_t at = place_of_member(members, key);
  if (at == members.size()) members.insert(members.end(), 2, key);
  members[at + 1] = std::move(value);
}

Value Arguments::get(size_t place, std::string_view name, const Value& usual) const {
  const Value* given = argument_at(*this, place, name);
  return given != nullptr ? *given : usual;
}

std::optional<std::string_view> Arguments::string(size_t place, std::string_view name) const {
  const Value* given = argument_at(*this, place, name);
  if (given == nullptr || given->is(Value::Kind::kNone)) return std::nullopt;
  return given->text().bytes();
}

Arguments Arguments::after(size_t count) const {
  spend(kStepBytes * (positional.size() + named.size()));
  return {{positional.begin() + std::min(count, positional.size()), positional.end()}, named};
}

}  // namespace kconv::jinja
