#include "runtime/server/response.h"

#include <fmt/format.h>

#include <ctime>

namespace kconv {
namespace {

std::string_view finish_reason(StopReason reason) {
  return reason == StopReason::kEndToken || reason == StopReason::kStopText ? "stop" : "length";
}

std::vector<uint64_t> widened(std::span<const Token> ids) { return {ids.begin(), ids.end()}; }

Json null_if_empty(std::string_view text) {
  return text.empty() ? Json() : Json(Json::Kind::kString, std::string(text));
}

}  // namespace

ResponseWriter::ResponseWriter(std::string_view model, const ApiRequest& request,
                               std::span<const Token> prompt)
    : model_(model), request_(request), prompt_(prompt), created_(std::time(nullptr)) {
  std::random_device random;
  id_ = fmt::format("{}-{:08x}{:08x}{:08x}", is_chat() ? "chatcmpl" : "cmpl", random(), random(),
                    random());
}

JsonWriter ResponseWriter::begin_choices() const {
  const std::string_view chat = request_.is_streamed ? "chat.completion.chunk" : "chat.completion";
  JsonWriter json;
  json.begin_object().member("id", id_).member("object", is_chat() ? chat : "text_completion");
  json.member("created", created_).member("model", model_).key("choices").begin_array();
  return json;
}

JsonWriter ResponseWriter::begin_choice() const {
  JsonWriter json = begin_choices();
  json.begin_object().member("index", 0);
  if (is_chat()) json.key(request_.is_streamed ? "delta" : "message").begin_object();
  return json;
}

void ResponseWriter::end_choice(JsonWriter& json, const Completion* finished) const {
  if (is_chat()) json.end();
  json.member("logprobs", Json());
  json.member("finish_reason", null_if_empty(finished ? finish_reason(finished->reason) : ""));
  if (finished != nullptr && request_.returns_token_ids) {
    json.member("prompt_token_ids", widened(prompt_))
        .member("token_ids", widened(finished->tokens));
  }
  json.end().end();
  if (request_.is_streamed && request_.streams_usage) json.member("usage", Json());
}

void ResponseWriter::add_usage(JsonWriter& json, const Completion& completion) const {
  // The end token was generated too.
  const size_t count =
      completion.tokens.size() + size_t{completion.reason == StopReason::kEndToken};
  json.key("usage").begin_object().member("prompt_tokens", prompt_.size());
  json.member("completion_tokens", count).member("total_tokens", prompt_.size() + count);
  json.key("prompt_tokens_details")
      .begin_object()
      .member("cached_tokens", completion.cached_tokens);
  json.end().end();
}

std::string ResponseWriter::whole(const Completion& completion) const {
  JsonWriter json = begin_choice();
  if (is_chat()) json.member("role", kAssistantRole);
  json.member(is_chat() ? "content" : "text", completion.text);
  if (!completion.reasoning.empty()) json.member("reasoning_content", completion.reasoning);
  end_choice(json, &completion);
  add_usage(json, completion);
  return json.finish();
}

std::string ResponseWriter::first_events() const {
  if (!is_chat()) return "";
  JsonWriter json = begin_choice();
  end_choice(json.member("role", kAssistantRole).member("content", ""), nullptr);
  return as_event(json.finish());
}

std::string ResponseWriter::text_event(std::string_view text, bool is_reasoning) const {
  JsonWriter json = begin_choice();
  const std::string_view key = is_reasoning ? "reasoning_content" : "content";
  end_choice(json.member(is_chat() ? key : "text", text), nullptr);
  return as_event(json.finish());
}

std::string ResponseWriter::last_events(const Completion& completion) const {
  JsonWriter json = begin_choice();
  if (!is_chat()) json.member("text", "");
  end_choice(json, &completion);
  std::string events = as_event(json.finish());
  if (request_.streams_usage) {
    json = begin_choices();
    add_usage(json.end(), completion);
    events += as_event(json.finish());
  }
  return events + as_event("[DONE]");
}

std::string ApiError::json() const {
  JsonWriter json;
  json.begin_object().key("error").begin_object().member("message", message);
  json.member("type", status >= 500 ? "server_error" : "invalid_request_error");
  return json.member("param", null_if_empty(field)).member("code", null_if_empty(code)).finish();
}

std::string as_event(std::string_view data) { return fmt::format("data: {}\n\n", data); }

std::string model_json(std::string_view model, int64_t created, size_t context) {
  JsonWriter json;
  json.begin_object().member("id", model).member("object", "model").member("created", created);
  return json.member("owned_by", "krun").member("max_model_len", context).finish();
}

}  // namespace kconv
