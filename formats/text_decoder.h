// The one place where the bytes of a text file become text. ICU reads the byte-order mark and
// converts what follows; a file without a mark is UTF-8. The result is UTF-8, with no mark.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace kconv {

enum class TextMode : uint8_t {
  kPlain,      // CRLF and CR become LF, as in Python's text files, and a NUL is refused
  kVerbatim,   // every character is kept
  kGenerated,  // the same for a model's UTF-8: it has no mark, and bad bytes become U+FFFD
};

// Takes a file in parts, which may end within a character.
class TextDecoder {
 public:
  // `origin` names the file in errors, which give the line.
  explicit TextDecoder(std::string origin, TextMode mode = TextMode::kPlain);
  TextDecoder(const TextDecoder&) = delete;
  TextDecoder& operator=(const TextDecoder&) = delete;
  ~TextDecoder();

  // Appends to `text`. The first part must hold the whole of any byte-order mark.
  void decode(std::string_view bytes, bool is_last, std::string& text);

 private:
  struct Converters;

  void append(std::string_view decoded, std::string& text);
  [[noreturn]] void refuse(std::string_view cause) const;

  std::string origin_;
  std::string start_;  // while it is too short to show a byte-order mark
  TextMode mode_;
  std::unique_ptr<Converters> converters_;  // null before the first part
  uint64_t line_ = 1;
  bool follows_return_ = false;
};

// A whole file, as plain text.
std::string decode_text(std::string_view bytes, const std::string& origin);

}  // namespace kconv
