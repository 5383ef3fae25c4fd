// The API's rules, apart from HTTP.
#pragma once

#include <mutex>
#include <variant>

#include "runtime/server/response.h"
#include "runtime/server/server.h"

namespace kconv {

// Safe to share between threads. All that it is given must outlive it.
class Service {
 public:
  struct Job {
    ApiRequest request;
    CompletionRequest completion;
  };

  Service(Sequence& sequence, const Tokenizer& tokenizer, const Chat* chat,
          const ServerOptions& options, const std::atomic<bool>& stop)
      : sequence_(sequence), tokenizer_(tokenizer), chat_(chat), options_(options), stop_(stop) {}

  // Finds every fault of the client's, so that none can follow the start of a stream.
  std::variant<Job, ApiError> prepare(Endpoint endpoint, std::string_view body) const;
  // Waits for its turn. Gives up once the client `has_left` or the server is to stop.
  std::variant<Completion, ApiError> run(const Job& job, const std::function<bool()>& has_left,
                                         const TextSink& sink = {});

 private:
  ChatPrompt prompt_of(const ApiRequest& request) const;

  std::mutex turn_;  // guards the sequence's contents
  Sequence& sequence_;
  bool is_spoiled_ = false;  // a failure may have left some of its layers ahead of the others
  const Tokenizer& tokenizer_;
  const Chat* chat_;
  const ServerOptions& options_;
  const std::atomic<bool>& stop_;
  const size_t context_ = sequence_.context();
  const size_t vocabulary_size_ = sequence_.vocabulary_size();
};

}  // namespace kconv
