// Python's values, as far as a template can tell them apart.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <variant>

#include "formats/jinja/budget.h"
#include "formats/jinja/text.h"

namespace kconv {
class Json;
}

namespace kconv::jinja {

class Value;
struct Arguments;
using List = std::vector<Value>;
using Function = std::function<Value(const Arguments&)>;

// Cheap to copy. Only a generator and a namespace can change. The second and a function belong to
// the rendering that made them, so no value owns itself.
class Value {
 public:
  enum class Kind : uint8_t {
    kUndefined,
    kNone,
    kBool,
    kInteger,
    kFloat,
    kString,
    kMarkup,  // a string that is marked safe, and so escapes what is added to it
    kList,
    kTuple,
    kGenerator,
    kDict,    // its items are a key, its value, the next key, ...
    kMethod,  // its items are the object and the method's name
    kNamespace,
    kFunction,
  };

  Value() = default;
  Value(std::nullptr_t) : kind_(Kind::kNone) {}
  Value(std::same_as<bool> auto flag) : kind_(Kind::kBool), data_(int64_t{flag}) {}
  Value(int64_t number) : kind_(Kind::kInteger), data_(number) {}
  Value(double number) : kind_(Kind::kFloat), data_(number) {}
  Value(Text text, Kind kind = Kind::kString);
  Value(List items, Kind kind = Kind::kList);
  explicit Value(const std::vector<Text>& texts) : Value(List(texts.begin(), texts.end())) {}
  explicit Value(List* attributes) : kind_(Kind::kNamespace), data_(attributes) {}
  explicit Value(const Function* function) : kind_(Kind::kFunction), data_(function) {}
  // `name` is for the error if it is used.
  static Value undefined(std::string_view name) { return {Text(name), Kind::kUndefined}; }
  // Its strings count as input.
  static Value of(const Json& json);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_defined() const { return kind_ != Kind::kUndefined; }
  bool is_missing() const { return kind_ <= Kind::kNone; }
  bool is_whole() const { return is(Kind::kBool) || is(Kind::kInteger); }
  bool is_number() const { return is_whole() || is(Kind::kFloat); }
  bool is_string() const { return is(Kind::kString) || is(Kind::kMarkup); }
  bool is_list() const { return is(Kind::kList) || is(Kind::kTuple); }
  bool is_true() const;

  // Each of these refuses a value of another kind.
  int64_t integer() const;
  double number() const;
  const Text& text() const;
  const List& items() const;
  List& attributes() const;
  const Function& function() const;
  [[noreturn]] void refuse_as(std::string_view wanted) const;

  // What a loop over it visits. A generator gives each only once.
  List elements() const;
  Value first() const;
  size_t length() const;
  // Of a dict or a namespace. Null if it has no such key.
  const Value* find(const Value& key) const;

  bool operator==(const Value& other) const;
  bool operator<(const Value& other) const;

 private:
  std::string_view undefined_name() const;

  Kind kind_ = Kind::kUndefined;
  uint16_t depth_ = 0;
  std::variant<int64_t, double, std::shared_ptr<const Text>, std::shared_ptr<List>, List*,
               const Function*>
      data_;
};

// In items that are laid out as a dict's.
void set_member(List& members, const Value& key, Value value);

struct Arguments {
  List positional;
  List named;  // laid out as a dict's items

  // The one at that place or with that name, or else `usual`.
  Value get(size_t place, std::string_view name, const Value& usual = {}) const;
  // The same for a string that may be left out, or none.
  std::optional<std::string_view> string(size_t place, std::string_view name) const;
  Arguments after(size_t count) const;
};

}  // namespace kconv::jinja
