#include "runtime/tokenizer/text_stream.h"

#include <algorithm>

namespace kconv {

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
  decoder_.decode(bytes, false, text_);
  return release(false);
}

std::string TextStream::finish() {
  decoder_.decode({}, true, text_);
  return release(true);
}

}  // namespace kconv
