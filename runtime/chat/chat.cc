#include "runtime/chat/chat.h"

#include <algorithm>

#include "quant/error.h"
#include "runtime/chat/template_text.h"

namespace kconv {
namespace {

std::string_view template_of(const Tokenizer& tokenizer) {
  const auto& templates = tokenizer.vocabulary().chat_templates;
  const auto found = templates.find("default");
  return found == templates.end() ? std::string_view() : found->second;
}

bool is_written_in(const ChatFormat& format, std::string_view source) {
  const auto has = [&](std::string_view text) {
    return source.find(text) != std::string_view::npos;
  };
  return has(format.sign.empty() ? format.markers.front() : format.sign) &&
         std::ranges::none_of(format.signs_of_others, has);
}

std::optional<std::string_view> missing_marker(const ChatFormat& format,
                                               const Tokenizer& tokenizer) {
  for (const std::string_view marker : format.markers) {
    if (!tokenizer.find_added(marker)) return marker;
  }
  return std::nullopt;
}

// A fine-tune's template may add words in a way that the format does not read.
std::optional<std::string> words_left_out(const ChatFormat& format, const Tokenizer& tokenizer) {
  const std::string_view source = template_of(tokenizer);
  const std::array<Message, 1> messages{{{kUserRole}}};
  PromptWriter out(tokenizer, format.markers);
  format.write({messages, source}, out);
  std::string prompt;
  for (const Token token : out.finish().tokens) prompt += tokenizer.bytes_of(token);
  for (const std::string& words : find_prose(source)) {
    if (prompt.find(words) == std::string::npos) return words;
  }
  return std::nullopt;
}

bool has_markup_of(const ChatFormat& format, const Tokenizer& tokenizer) {
  const std::string_view source = template_of(tokenizer);
  const bool has_sign = source.empty() ? format.sign.empty() || tokenizer.find_added(format.sign)
                                       : is_written_in(format, source);
  return has_sign && !missing_marker(format, tokenizer);
}

void refuse_words_left_out(const Tokenizer& tokenizer) {
  for (const ChatFormat* format : kChatFormats) {
    if (!has_markup_of(*format, tokenizer)) continue;
    if (const std::optional<std::string> words = words_left_out(*format, tokenizer)) {
      fail_input(
          "{}: its chat template is of no known format, since it adds words such as \"{}\"; give "
          "them with --system, and --chat-template {}",
          tokenizer.origin(), *words, format->name);
    }
  }
}

}  // namespace

std::string chat_format_names() {
  std::string names;
  for (const ChatFormat* format : kChatFormats) {
    if (!names.empty()) names += format == kChatFormats.back() ? " or " : ", ";
    names += format->name;
  }
  return names;
}

const ChatFormat& find_chat_format(std::string_view name) {
  for (const ChatFormat* format : kChatFormats) {
    if (format->name == name) return *format;
  }
  fail_usage("\"{}\" is not a chat format; choose {}", name, chat_format_names());
}

const ChatFormat* recognise_chat_format(const Tokenizer& tokenizer) {
  for (const ChatFormat* format : kChatFormats) {
    if (has_markup_of(*format, tokenizer) && !words_left_out(*format, tokenizer)) return format;
  }
  return nullptr;
}

Chat::Chat(const Tokenizer& tokenizer, const ChatOptions& options)
    : tokenizer_(tokenizer),
      format_(options.format != nullptr ? options.format : recognise_chat_format(tokenizer)),
      source_(template_of(tokenizer)),
      thinks_(options.thinks) {
  if (format_ == nullptr) {
    refuse_words_left_out(tokenizer);
    fail_input("{}: {}; write the prompt out without --chat, or give --chat-template {}",
               tokenizer.origin(),
               source_.empty() ? "has no chat template, nor the tokens of a known chat format"
                               : "its chat template and tokens are of no known format",
               chat_format_names());
  }
  if (const auto marker = missing_marker(*format_, tokenizer)) {
    fail_usage("--chat-template: {} needs the token {}, which {} lacks; choose another format",
               format_->name, *marker, tokenizer.origin());
  }
  if (!is_written_in(*format_, source_)) source_ = {};
  if (thinks_ &&
      (format_->has_thinking_switch == nullptr || !format_->has_thinking_switch(source_))) {
    fail_usage("--reasoning: {} has no known switch for it; leave it out", tokenizer.origin());
  }
}

ChatPrompt Chat::prompt(std::span<const Message> messages) const {
  require(!messages.empty());
  PromptWriter out(tokenizer_, format_->markers);
  format_->write({messages, source_, thinks_}, out);
  return out.finish();
}

}  // namespace kconv
