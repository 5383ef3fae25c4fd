#pragma once

#include <atomic>

#include "runtime/chat/chat.h"
#include "runtime/completion.h"

namespace kconv {

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 8080;  // 0 for any free one
  std::string model_name;
  SamplingOptions sampling;      // for what a request leaves out
  std::optional<uint64_t> seed;  // the same; if empty, each request gets a random one
  // Called once, when clients can connect.
  std::function<void(const std::string& url)> on_listening;
  // Called from any thread, with a line for each completion and each refusal.
  std::function<void(const std::string& line)> log;
};

// Answers OpenAI's API until `stop` is set, computing one request at a time. Without a `chat`, it
// refuses chats. An address that cannot be listened on is a resource error.
void serve(Sequence& sequence, const Tokenizer& tokenizer, const Chat* chat,
           const ServerOptions& options, const std::atomic<bool>& stop);

}  // namespace kconv
