#include "runtime/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>

#include "quant/bytes.h"

namespace kconv {
namespace {

struct Character {
  int32_t code = -1;  // if there is none, or it is not UTF-8
  size_t size_bytes = 1;
};

Character first_character(std::string_view text) {
  int32_t code = -1;
  const auto size = utf8proc_iterate(bytes_of(text).data(), std::ssize(text), &code);
  return size > 0 ? Character{code, static_cast<size_t>(size)} : Character{};
}

Character last_character(std::string_view text) {
  for (size_t size = 1; size <= std::min<size_t>(4, text.size()); ++size) {
    const Character found = first_character(text.substr(text.size() - size));
    if (found.code >= 0 && found.size_bytes == size) return found;
  }
  return {};
}

bool is_white_space(int32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  return (code >= '\t' && code <= '\r') || code == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

// The categories from Lu to Nl are the letters, marks and numbers, less fractions and their kind.
bool is_word_character(int32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC || code == 0x200C || code == 0x200D;
}

void append_composed(std::string_view valid, std::string& out) {
  uint8_t* composed = nullptr;
  const auto size =
      utf8proc_map(bytes_of(valid).data(), std::ssize(valid), &composed,
                   static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
  const std::unique_ptr<uint8_t, void (*)(void*)> owner(composed, std::free);
  if (size < 0) throw std::bad_alloc();
  out.append(composed, composed + size);
}

}  // namespace

std::string to_nfc(std::string_view text) {
  // Nothing below U+0300 changes.
  if (std::ranges::all_of(text, [](uint8_t byte) { return byte < 0xCC; })) return std::string(text);
  std::string out;
  size_t start = 0;
  for (size_t at = 0; at < text.size();) {
    const Character next = first_character(text.substr(at));
    // utf8proc 2.8 drops U+11A7 after a Hangul syllable. It joins nothing, so it can go around.
    if (next.code < 0 || next.code == 0x11A7) {
      append_composed(text.substr(start, at - start), out);
      out += text.substr(at, next.size_bytes);
      start = at + next.size_bytes;
    }
    at += next.size_bytes;
  }
  append_composed(text.substr(start), out);
  return out;
}

size_t leading_space_bytes(std::string_view text) {
  size_t size = 0;
  for (Character next; is_white_space((next = first_character(text.substr(size))).code);) {
    size += next.size_bytes;
  }
  return size;
}

size_t trailing_space_bytes(std::string_view text) {
  size_t end = text.size();
  for (Character last; is_white_space((last = last_character(text.substr(0, end))).code);) {
    end -= last.size_bytes;
  }
  return text.size() - end;
}

bool starts_within_word(std::string_view text) {
  return is_word_character(first_character(text).code);
}

bool ends_within_word(std::string_view text) {
  return is_word_character(last_character(text).code);
}

}  // namespace kconv
