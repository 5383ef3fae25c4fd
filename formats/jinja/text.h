// Python's strings, in UTF-8, with a record of which bytes came from the messages.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kconv::jinja {

inline constexpr size_t kNowhere = std::string_view::npos;

class Text {
 public:
  Text() = default;
  explicit Text(std::string_view bytes, bool is_input = false);

  std::string_view bytes() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  bool has_input() const { return from_input_.find('\1') != kNowhere; }
  bool is_input(size_t at) const { return from_input_[at] != 0; }
  // The end of the run from `at` that is all input, or has none.
  size_t end_of_run(size_t at) const;

  Text& operator+=(const Text& more);
  Text& operator+=(std::string_view more) { return *this += Text(more); }
  Text part(size_t start, size_t size = kNowhere) const;
  size_t find(std::string_view wanted, size_t start = 0) const;
  std::vector<Text> characters() const;
  // Without any of `these` characters at those ends, or else without white space.
  Text stripped(bool left, bool right, std::optional<std::string_view> these = {}) const;
  Text replaced(std::string_view old, const Text& replacement, int64_t most = -1) const;
  // At each `separator`, or else at runs of white space.
  std::vector<Text> split(std::optional<std::string_view> separator, int64_t most = -1) const;
  std::vector<Text> lines(bool keeps_ends = false) const;
  Text upper() const;
  Text lower() const;
  Text capitalized() const;

 private:
  std::string bytes_;
  std::string from_input_;  // 1 or 0 for each byte
};

// Removes the first character. A byte that is not UTF-8 gives U+FFFD.
char32_t take_character(std::string_view& text);
size_t count_characters(std::string_view text);
std::string encode_character(char32_t character);
// As Python's methods of these names.
bool is_space(char32_t character);
bool is_printable(char32_t character);
bool is_alpha(char32_t character);
bool is_digit(char32_t character);

}  // namespace kconv::jinja
