// JSON as Python writes it, which is what model files hold: NaN, Infinity, integers of any size and
// a byte-order mark are all accepted.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kconv {

struct InputFile;
struct Limit;

// A parsed value. Members keep their order and numbers their spelling, so a document can be edited
// and written back. Asking a value for what it is not gives an empty answer, never an error.
class Json {
 public:
  enum class Kind : uint8_t { kNull, kBool, kNumber, kString, kArray, kObject };
  using Visitor = std::function<void(std::string_view key, const Json& value)>;

  Json() = default;
  // `text` is a string's content, or a number's or boolean's spelling.
  Json(Kind kind, std::string text) : kind_(kind), text_(std::move(text)) {}

  // `origin` names the file in errors.
  static Json parse(std::string_view text, const std::string& origin);
  // For objects too large to hold as a tree: visits each member of the top-level object or, if
  // `within` is not empty, of its member of that name.
  static void parse_members(std::string_view text, const std::string& origin,
                            std::string_view within, const Visitor& visit);

  Kind kind() const { return kind_; }
  bool is_null() const { return kind_ == Kind::kNull; }
  bool is_string() const { return kind_ == Kind::kString; }
  bool is_array() const { return kind_ == Kind::kArray; }
  bool is_object() const { return kind_ == Kind::kObject; }

  const std::string& text() const { return text_; }
  std::optional<bool> boolean() const;
  std::optional<uint64_t> count() const;  // a non-negative integer
  std::optional<double> number() const;

  // An array's elements, or an object's values in the order of keys().
  std::span<const Json> items() const { return items_; }
  std::span<const std::string> keys() const { return keys_; }
  // Null if absent. Of repeated keys the last counts, as in Python.
  const Json& operator[](std::string_view key) const;

  void append(Json item);
  void append(std::string_view key, Json value);
  Json* find(std::string_view key);
  void erase(std::string_view key);

 private:
  Kind kind_ = Kind::kNull;
  std::string text_;
  std::vector<Json> items_;
  std::vector<std::string> keys_;
};

// Of a file whose size is within the limit.
Json read_json(const Limit& limit, const InputFile& input);
// The same for a file that holds an array.
Json read_json_list(const Limit& limit, const InputFile& input);
// Fails as read_json() does if the file is cut short or has holes, without building its tree.
void expect_json_object(const Limit& limit, const InputFile& input);

bool is_utf8(std::string_view text);

}  // namespace kconv
