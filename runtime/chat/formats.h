// The formats that --chat-template names, which also serve a model that has no template.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "runtime/tokenizer/tokenizer.h"

namespace kconv {

struct ChatFormat {
  std::string_view name;
  std::string_view markers;  // the tokens that it cannot do without, with spaces between
  // What a model's own template has if it is of this family.
  std::string_view sign;
  std::string_view source;  // in Jinja; empty for Kimi K3's, which is code

  // Empty if the vocabulary has them all.
  std::string_view missing_marker(const Tokenizer& tokenizer) const;
};

std::span<const ChatFormat> chat_formats();
// "kimi-k3, kimi-k2, ... or mistral"
std::string chat_format_names();
// A usage error if there is none of this name.
const ChatFormat& find_chat_format(std::string_view name);
// By the model's template or, if that is empty, by its vocabulary. Null if it is none of them.
const ChatFormat* recognise_chat_format(const Tokenizer& tokenizer, std::string_view source);

}  // namespace kconv
