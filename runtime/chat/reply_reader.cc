#include "runtime/chat/reply_reader.h"

#include <algorithm>

#include "runtime/chat/kimi_k3.h"

namespace kconv {

ReplyReader::ReplyReader(const Tokenizer& tokenizer, const ReplyMarkup& markup)
    : tokenizer_(tokenizer),
      open_(tokenizer.find_added(markup.has_tags ? kimi_k3::kOpen : kThinkStart)),
      close_(tokenizer.find_added(markup.has_tags ? kimi_k3::kClose : kThinkEnd)),
      tag_end_(markup.has_tags ? tokenizer.find_added(kimi_k3::kSeparator) : std::nullopt),
      // Without a token to end it, reasoning would swallow the answer.
      is_reasoning_(markup.starts_in_reasoning && close_) {}

std::string_view ReplyReader::read_plain(Token token) {
  // Once the answer has begun, these tokens are something that it talks about.
  if (!has_answered_ && close_ && (token == open_ || token == close_)) {
    is_reasoning_ = token == open_;
    has_reasoned_ = true;
    return {};
  }
  std::string_view bytes = tokenizer_.bytes_of(token);
  if (is_reasoning_ || has_answered_) return bytes;
  if (has_reasoned_) bytes.remove_prefix(std::min(bytes.find_first_not_of('\n'), bytes.size()));
  has_answered_ = bytes.find_first_not_of('\n') != std::string_view::npos;
  return bytes;
}

std::string_view ReplyReader::read_tagged(Token token) {
  if (token == open_ || token == close_) {
    tag_ = token == open_ ? "" : "/";
  } else if (token == tag_end_) {
    if (tag_) is_reasoning_ = *tag_ == "think";
    tag_.reset();
  } else if (tag_) {
    *tag_ += tokenizer_.bytes_of(token);
  } else {
    return tokenizer_.bytes_of(token);
  }
  return {};
}

}  // namespace kconv
