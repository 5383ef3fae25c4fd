// The JSON that OpenAI's API answers with.
#pragma once

#include "formats/json_writer.h"
#include "runtime/completion.h"
#include "runtime/server/request.h"

namespace kconv {

// Writes the answer to one request, whole or as server-sent events.
class ResponseWriter {
 public:
  // All three must outlive it.
  ResponseWriter(std::string_view model, const ApiRequest& request, std::span<const Token> prompt);

  std::string whole(const Completion& completion) const;

  std::string first_events() const;  // may be empty
  std::string text_event(std::string_view text, bool is_reasoning) const;
  std::string last_events(const Completion& completion) const;

 private:
  bool is_chat() const { return request_.endpoint == Endpoint::kChat; }
  JsonWriter begin_choices() const;
  JsonWriter begin_choice() const;
  void end_choice(JsonWriter& json, const Completion* finished) const;
  void add_usage(JsonWriter& json, const Completion& completion) const;

  std::string_view model_;
  const ApiRequest& request_;
  std::span<const Token> prompt_;
  std::string id_;
  int64_t created_;
};

struct ApiError {
  int status;
  std::string message;
  std::string field;  // may be empty, as may the code
  std::string_view code;

  std::string json() const;
};

std::string as_event(std::string_view data);
std::string model_json(std::string_view model, int64_t created, size_t context);

}  // namespace kconv
