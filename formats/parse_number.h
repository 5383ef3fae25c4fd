#pragma once

#include <charconv>
#include <optional>
#include <string_view>

namespace kconv {

// Empty unless all of the text is one number that the type can hold.
template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  Number value{};
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || stop != text.data() + text.size()) return std::nullopt;
  return value;
}

}  // namespace kconv
