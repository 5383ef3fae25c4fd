#include "tools/terminal/units.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "formats/letter_case.h"
#include "formats/parse_number.h"
#include "quant/error.h"

namespace kconv {

uint64_t parse_count(std::string_view text, uint64_t largest) {
  const std::optional<uint64_t> value = parse_number<uint64_t>(text);
  if (!value || *value > largest) {
    fail_usage("\"{}\" is not valid; give a whole number from 0 to {}", text, largest);
  }
  return *value;
}

size_t parse_threads(std::string_view text) { return text == "-1" ? 0 : parse_count(text, 4096); }

double parse_real(std::string_view text) {
  const std::optional<double> value = parse_number<double>(text);
  if (!value || !std::isfinite(*value) || *value < 0) {
    fail_usage("\"{}\" is not valid; give a number of 0 or more", text);
  }
  return *value;
}

uint64_t parse_size(std::string_view text) {
  constexpr std::string_view kPrefixes = "KMGT";
  double value = 0;
  const auto [stop, error] =
      std::from_chars(text.begin(), text.end(), value, std::chars_format::fixed);
  std::string unit = upper_case({stop, text.end()});
  std::erase(unit, ' ');
  if (unit.ends_with('B')) unit.pop_back();
  const size_t prefix = unit.empty() ? std::string_view::npos : kPrefixes.find(unit.front());
  if (prefix != std::string_view::npos && (unit.size() == 1 || unit.substr(1) == "I")) {
    value *= std::pow(unit.size() == 1 ? 1000 : 1024, prefix + 1);
    unit.clear();
  }
  if (error != std::errc() || !unit.empty() || std::isnan(value) || value < 1 || value > 0x1p62) {
    fail_usage("\"{}\" is not a size; give bytes, or a number with a unit, as in 48G or 512MiB",
               text);
  }
  return std::llround(value);
}

std::string format_size(uint64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  auto value = static_cast<double>(bytes) / 1000;
  std::string_view prefixes = "kMGTPE";
  while (value >= 999.5) {
    value /= 1000;
    prefixes.remove_prefix(1);
  }
  const int decimals = (value < 99.95 ? 1 : 0) + (value < 9.995 ? 1 : 0);
  return fmt::format("{:.{}f} {}B", value, decimals, prefixes.front());
}

std::string format_count(uint64_t count) {
  std::string digits = std::to_string(count);
  for (size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, ",");
  return digits;
}

std::string format_plural(uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", format_count(count), noun, count == 1 ? "" : "s");
}

std::string format_duration(double seconds) {
  if (seconds < 59.95) return fmt::format("{:.1f} s", seconds);
  const int64_t whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{} min {:02} s", whole / 60, whole % 60);
  return fmt::format("{} h {:02} min", whole / 3600, whole / 60 % 60);
}

}  // namespace kconv
