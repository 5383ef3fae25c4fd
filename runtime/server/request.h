// The bodies of OpenAI's /v1/chat/completions and /v1/completions.
#pragma once

#include "runtime/chat/conversation.h"
#include "runtime/sampling.h"

namespace kconv {

// The place that an error names when no one field is at fault.
inline constexpr std::string_view kRequestBody = "request body";

enum class Endpoint : uint8_t { kChat, kText };

struct ApiRequest {
  Endpoint endpoint;
  std::vector<Message> messages;  // of a chat
  std::string prompt;             // otherwise this
  std::vector<Token> prompt_ids;  // or these
  size_t max_tokens;
  SamplingOptions sampling;
  std::vector<std::string> stop_texts;
  bool is_streamed = false;
  bool streams_usage = false;
  bool returns_token_ids = false;
};

// A usage error starts with the field's name. A field that asks for what we do not do is one, so
// that no client gets something else without knowing.
ApiRequest parse_request(Endpoint endpoint, std::string_view body, const SamplingOptions& defaults);

}  // namespace kconv
