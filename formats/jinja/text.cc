#include "formats/jinja/text.h"

#include <unicode/casemap.h>
#include <unicode/uchar.h>
#include <unicode/unistr.h>

#include <algorithm>
#include <cstring>

#include "formats/jinja/budget.h"

namespace kconv::jinja {
namespace {

using CaseMapping = void (*)(const char*, uint32_t, icu::StringPiece, icu::ByteSink&, icu::Edits*,
                             UErrorCode&);

Text with_case(const Text& text, CaseMapping map) {
  Text result;
  for (size_t at = 0, end = 0; at < text.size(); at = end) {
    end = text.end_of_run(at);
    std::string mapped;
    icu::StringByteSink sink(&mapped);
    UErrorCode status = U_ZERO_ERROR;
    map("", 0, {&text.bytes()[at], static_cast<int32_t>(end - at)}, sink, nullptr, status);
    result += Text(mapped, text.is_input(at));
  }
  return result;
}

}  // namespace

Text::Text(std::string_view bytes, bool is_input) {
  spend(kStepBytes + 2 * bytes.size());
  bytes_ = bytes;
  from_input_.assign(bytes.size(), is_input ? '\1' : '\0');
}

size_t Text::end_of_run(size_t at) const {
  return std::min(from_input_.find_first_not_of(from_input_[at], at), size());
}

Text& Text::operator+=(const Text& more) {
  spend(kStepBytes + 2 * more.size());
  bytes_ += more.bytes_;
  from_input_ += more.from_input_;
  return *this;
}

Text Text::part(size_t start, size_t size) const {
  Text result(bytes().substr(start, size));
  result.from_input_.assign(from_input_, start, size);
  return result;
}

size_t Text::find(std::string_view wanted, size_t start) const {
  const auto* found = static_cast<const char*>(
      ::memmem(bytes_.data() + start, size() - start, wanted.data(), wanted.size()));
  const size_t at = found != nullptr ? found - bytes_.data() : kNowhere;
  spend(kStepBytes + std::min(at, size()) - start + wanted.size());
  return at;
}

std::vector<Text> Text::characters() const {
  std::vector<Text> result;
  for (std::string_view rest = bytes_; !rest.empty();) {
    const size_t start = size() - rest.size();
    take_character(rest);
    spend(sizeof(Text));
    result.push_back(part(start, size() - rest.size() - start));
  }
  return result;
}

Text Text::stripped(bool left, bool right, std::optional<std::string_view> these) const {
  spend(size() * (1 + these.value_or("").size() / kStepBytes));
  size_t first = kNowhere;
  size_t end = 0;
  for (std::string_view rest = bytes_; !rest.empty();) {
    const size_t start = size() - rest.size();
    const char32_t character = take_character(rest);
    const std::string_view spelling = bytes().substr(start, size() - rest.size() - start);
    if (these ? these->find(spelling) != kNowhere : is_space(character)) continue;
    first = std::min(first, start);
    end = start + spelling.size();
  }
  if (first == kNowhere) return {};
  const size_t start = left ? first : 0;
  return part(start, (right ? end : size()) - start);
}

Text Text::replaced(std::string_view old, const Text& replacement, int64_t most) const {
  std::vector<Text> parts = old.empty() ? characters() : split(old, most);
  if (old.empty()) {
    parts.emplace(parts.begin());
    parts.emplace_back();
  }
  Text result = parts.front();
  for (size_t i = 1; i < parts.size(); ++i) {
    if (most < 0 || i <= static_cast<size_t>(most)) result += replacement;
    result += parts[i];
  }
  return result;
}

std::vector<Text> Text::split(std::optional<std::string_view> separator, int64_t most) const {
  std::vector<Text> parts;
  const auto is_last = [&] { return static_cast<int64_t>(parts.size()) == most; };
  size_t start = 0;
  if (separator) {
    if (separator->empty()) refuse("a string cannot be split at nothing");
    for (size_t at = 0; !is_last() && (at = find(*separator, start)) != kNowhere;) {
      parts.push_back(part(start, at - start));
      start = at + separator->size();
    }
    parts.push_back(part(start));
    return parts;
  }
  spend(size());
  for (std::string_view rest = bytes_; !rest.empty();) {
    const size_t at = size() - rest.size();
    if (is_space(take_character(rest))) {
      if (at > start) parts.push_back(part(start, at - start));
      start = size() - rest.size();
    } else if (is_last()) {
      break;
    }
  }
  if (start < size()) parts.push_back(part(start));
  return parts;
}

std::vector<Text> Text::lines(bool keeps_ends) const {
  constexpr std::u32string_view kEnds = U"\n\v\f\r\x1C\x1D\x1E\u0085\u2028\u2029";
  std::vector<Text> result;
  size_t start = 0;
  for (std::string_view rest = bytes_; !rest.empty();) {
    const size_t at = size() - rest.size();
    if (rest.starts_with("\r\n")) rest.remove_prefix(1);
    if (kEnds.find(take_character(rest)) == kNowhere) continue;
    const size_t next = size() - rest.size();
    result.push_back(part(start, (keeps_ends ? next : at) - start));
    start = next;
  }
  if (start < size()) result.push_back(part(start));
  return result;
}

Text Text::upper() const { return with_case(*this, icu::CaseMap::utf8ToUpper); }
Text Text::lower() const { return with_case(*this, icu::CaseMap::utf8ToLower); }

Text Text::capitalized() const {
  std::string_view rest = bytes_;
  if (!rest.empty()) take_character(rest);
  const size_t first = size() - rest.size();
  return part(0, first).upper() += part(first).lower();
}

char32_t take_character(std::string_view& text) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
  const auto size = static_cast<int32_t>(std::min<size_t>(text.size(), U8_MAX_LENGTH));
  int32_t used = 0;
  UChar32 character = 0;
  U8_NEXT_OR_FFFD(bytes, used, size, character);  // NOLINT(bugprone-*)
  text.remove_prefix(used);
  return character;
}

size_t count_characters(std::string_view text) {
  spend(text.size());
  size_t count = 0;
  for (; !text.empty(); ++count) take_character(text);
  return count;
}

std::string encode_character(char32_t character) {
  std::string bytes;
  return icu::UnicodeString(static_cast<UChar32>(character)).toUTF8String(bytes);
}

bool is_space(char32_t character) { return u_isspace(character) != 0; }
bool is_alpha(char32_t character) { return u_isalpha(character) != 0; }
bool is_digit(char32_t character) { return u_isdigit(character) != 0; }

bool is_printable(char32_t character) {
  return character == ' ' || (U_GET_GC_MASK(character) & (U_GC_C_MASK | U_GC_Z_MASK)) == 0;
}

}  // namespace kconv::jinja
