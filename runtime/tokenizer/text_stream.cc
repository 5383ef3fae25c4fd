#include "runtime/tokenizer/text_stream.h"

#include <algorithm>
#include <utility>

namespace kconv {
namespace {

constexpr std::string_view kReplacement = "\uFFFD";

// These two follow the Unicode Standard's table 3-7. The length is 0 if no character starts so.
size_t character_length(uint8_t lead) {
  if (lead < 0x80) return 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  return 2 + size_t{lead >= 0xE0} + size_t{lead >= 0xF0};
}

bool continues(std::string_view start, uint8_t byte) {
  if (byte < 0x80 || byte > 0xBF) return false;
  if (start == "\xE0") return byte >= 0xA0;
  if (start == "\xED") return byte < 0xA0;
  if (start == "\xF0") return byte >= 0x90;
  if (start == "\xF4") return byte < 0x90;
  return true;
}

}  // namespace

// A broken start of a character becomes one replacement, as in Python and browsers.
void TextStream::decode(uint8_t byte) {
  if (!character_.empty() && !continues(character_, byte)) {
    text_ += kReplacement;
    character_.clear();
  }
  character_ += static_cast<char>(byte);
  const size_t length = character_length(character_.front());
  if (character_.size() < length) return;
  text_ += length == 0 ? kReplacement : character_;
  character_.clear();
}

std::string TextStream::release(bool is_last) {
  if (has_stopped_) return "";
  size_t end = text_.size();
  for (const std::string& stop : stop_texts_) end = std::min(end, text_.find(stop));
  has_stopped_ = end != text_.size();
  for (size_t at = 0; at < end && !has_stopped_ && !is_last; ++at) {
    const std::string_view tail = std::string_view(text_).substr(at);
    const auto begins = [&](const std::string& stop) { return stop.starts_with(tail); };
    if (std::ranges::any_of(stop_texts_, begins)) end = at;
  }
  std::string released = text_.substr(0, end);
  text_.erase(0, end);
  return released;
}

std::string TextStream::add(std::string_view bytes) {
  for (const char byte : bytes) decode(byte);
  return release(false);
}

std::string TextStream::finish() {
  if (!std::exchange(character_, {}).empty()) text_ += kReplacement;
  return release(true);
}

}  // namespace kconv
