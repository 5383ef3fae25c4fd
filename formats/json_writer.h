#pragma once

#include <concepts>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "formats/json.h"

namespace kconv {

// Builds JSON text front to back, without a tree.
class JsonWriter {
 public:
  // Containers nested deeper than `indented_levels` go on one line.
  explicit JsonWriter(size_t indented_levels = 0) : indented_levels_(indented_levels) {}

  // Spells the text as Python's json.dumps does, on one line or with `indent` spaces to a level.
  static JsonWriter like_python(size_t indent = 0);

  JsonWriter& begin_object() { return begin('{', '}'); }
  JsonWriter& begin_array() { return begin('[', ']'); }
  JsonWriter& end();
  JsonWriter& key(std::string_view name);

  JsonWriter& value(std::string_view text);
  JsonWriter& value(std::span<const uint64_t> numbers);
  JsonWriter& value(std::span<const std::string> texts);
  JsonWriter& value(const Json& json);
  JsonWriter& value(std::floating_point auto number) { return real(number); }
  JsonWriter& value(std::same_as<bool> auto flag) { return token(flag ? "true" : "false"); }
  template <std::integral Integer>
    requires(!std::same_as<Integer, bool>)
  JsonWriter& value(Integer number) {
    return token(std::to_string(number));
  }

  template <class Value>
  JsonWriter& member(std::string_view name, const Value& content) {
    return key(name).value(content);
  }

  // The text since the last call, for a document that is put together in parts.
  std::string take() { return std::exchange(text_, {}); }
  // Closes whatever is still open.
  std::string finish();

 private:
  JsonWriter& begin(char opener, char closer);
  JsonWriter& token(std::string_view spelling);
  JsonWriter& real(double number);
  void separate();
  void add_character(std::string_view character);
  void break_line(size_t level);

  size_t indented_levels_;
  size_t indent_ = 2;
  bool is_like_python_ = false;
  std::string text_;
  std::string closers_;
  bool is_first_ = true;
  bool follows_key_ = false;
};

}  // namespace kconv
