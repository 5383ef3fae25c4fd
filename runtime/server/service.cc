#include "runtime/server/service.h"

#include <chrono>

#include "quant/error.h"

namespace kconv {
namespace {

// nginx's status for a request whose client has gone.
constexpr int kClientLeft = 499;

ApiError refusal(std::string_view message) {
  const std::string_view place = message.substr(0, message.find(": "));
  const bool is_field = place != message && place != kRequestBody;
  return {400, std::string(message), std::string(is_field ? place : "")};
}

}  // namespace

ChatPrompt Service::prompt_of(const ApiRequest& request) const {
  if (request.endpoint == Endpoint::kChat) {
    if (chat_ != nullptr) return chat_->prompt(request.messages, "messages");
    fail_usage(
        "messages: the model has no usable chat template; use /v1/completions, or start the server "
        "with --chat-template");
  }
  for (const Token id : request.prompt_ids) {
    if (id < vocabulary_size_) continue;
    fail_usage("prompt: the model has no token {}; use ids below {}", id, vocabulary_size_);
  }
  if (!request.prompt_ids.empty()) return {request.prompt_ids};
  if (request.prompt.empty() && !tokenizer_.find_special("bos")) {
    fail_usage("prompt: is empty, and the model has no BOS token to start from; give some text");
  }
  return {tokenizer_.encode_prompt(request.prompt)};
}

std::variant<Service::Job, ApiError> Service::prepare(Endpoint endpoint,
                                                      std::string_view body) const {
  SamplingOptions defaults = options_.sampling;
  defaults.seed = options_.seed.value_or(std::random_device()());
  Job job{};
  try {
    job.request = parse_request(endpoint, body, defaults);
    job.completion.prompt = prompt_of(job.request);
  } catch (const Error& error) {
    return refusal(error.what());
  }
  const bool is_chat = endpoint == Endpoint::kChat;
  if (const size_t size = job.completion.prompt.tokens.size(); size > context_) {
    ApiError error = refusal(fmt::format(
        "{}: {} tokens do not fit in a context of {}; shorten the input, or start the server with "
        "a larger --ctx-size if the model allows one",
        is_chat ? "messages" : "prompt", size, context_));
    error.code = "context_length_exceeded";
    return error;
  }
  job.completion.options = {job.request.max_tokens, job.request.sampling};
  job.completion.stop_texts = job.request.stop_texts;
  return job;
}

std::variant<Completion, ApiError> Service::run(const Job& job,
                                                const std::function<bool()>& has_left,
                                                const TextSink& sink) {
  CompletionRequest request = job.completion;
  request.options.is_cancelled = [&] { return stop_ || has_left(); };
  const std::lock_guard lock(turn_);
  const auto start = std::chrono::steady_clock::now();
  Completion completion{.reason = StopReason::kCancelled};
  try {
    if (is_spoiled_) sequence_.reset();
    is_spoiled_ = false;
    // One that gave up while it waited does not cost the others their cache.
    if (!request.options.is_cancelled()) {
      completion = complete(sequence_, tokenizer_, request, sink);
    }
  } catch (const std::exception& error) {
    is_spoiled_ = true;
    return ApiError{500, error.what()};
  }
  if (completion.reason == StopReason::kCancelled) {
    if (stop_) return ApiError{503, "the server is stopping; send the request again later"};
    return ApiError{kClientLeft,
                    fmt::format("the client hung up after {} tokens", completion.tokens.size())};
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  options_.log(fmt::format("200: {} prompt tokens ({} cached), {} generated, {:.1f} s",
                           request.prompt.tokens.size(), completion.cached_tokens,
                           completion.tokens.size(), elapsed.count()));
  return completion;
}

}  // namespace kconv
