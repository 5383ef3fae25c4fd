#include "runtime/server/request.h"

#include <algorithm>

#include "formats/json_writer.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr size_t kUnlimited = INT32_MAX;
constexpr size_t kDefaultTextTokens = 16;  // OpenAI's
// Every token is searched for each of them.
constexpr size_t kMostStopTexts = 64;
constexpr size_t kLongestStopText = 1024;

// These do not bear on the reply. There is one model, whatever it is called.
constexpr std::array<std::string_view, 8> kIgnoredFields{"model",
                                                         "user",
                                                         "metadata",
                                                         "store",
                                                         "service_tier",
                                                         "safety_identifier",
                                                         "prompt_cache_key",
                                                         "parallel_tool_calls"};

// Features that we lack, with the values that do not ask for them. Clients send these unprompted.
constexpr std::array<std::pair<std::string_view, std::string_view>, 13> kNeutralValues{{
    {"n", "1"},
    {"best_of", "1"},
    {"echo", "false"},
    {"suffix", R"("")"},
    {"logprobs", "false"},
    {"top_logprobs", "0"},
    {"logit_bias", "{}"},
    {"tools", "[]"},
    {"functions", "[]"},
    {"tool_choice", R"("none")"},
    {"tool_choice", R"("auto")"},
    {"modalities", R"(["text"])"},
    {"response_format", R"({"type":"text"})"},
}};

// Puts `place` before the message of a failure.
template <class Read>
void within(std::string_view place, Read read) {
  try {
    read();
  } catch (const Error& error) {
    fail_usage("{}: {}", place, error.what());
  }
}

// Clients that hold every number as a float write 5.0. A seed would not survive becoming one.
Json whole(const Json& number) {
  const std::string& text = number.text();
  return {number.kind(), text.substr(0, text.size() - (text.ends_with(".0") ? 2 : 0))};
}

bool flag_of(const Json& value) {
  const std::optional<bool> flag = value.boolean();
  if (!flag && !value.is_null()) fail_usage("is not valid; give true or false");
  return flag.value_or(false);
}

std::string content_of(const Json& content) {
  if (content.is_string() || content.is_null()) return content.text();
  if (!content.is_array()) fail_usage("has content that is not text; give a string or text parts");
  std::string text;
  for (const Json& part : content.items()) {
    if (part["type"].text() != "text" || !part["text"].is_string()) {
      fail_usage(R"(has a part that is not text; give each as {{"type": "text", "text": "..."}})");
    }
    text += part["text"].text();
  }
  return text;
}

std::string_view role_of(const Json& message) {
  const std::string& role = message["role"].text();
  if (role == "developer") return kSystemRole;
  for (const std::string_view known : {kSystemRole, kUserRole, kAssistantRole}) {
    if (role == known) return known;
  }
  fail_usage("has the role \"{}\"; use system, developer, user or assistant", role);
}

void read_messages(const Json& value, ApiRequest& request) {
  if (!value.is_array()) fail_usage("is not valid; give an array");
  for (const Json& message : value.items()) {
    within(fmt::format("item {}", request.messages.size()), [&] {
      const std::string_view role = role_of(message);
      if (!message["tool_calls"].items().empty() || !message["function_call"].is_null()) {
        fail_usage("has tool calls, which are not supported; leave them out");
      }
      if (message["content"].is_null() && role != kAssistantRole) {
        fail_usage("has no content; give a string or text parts");
      }
      request.messages.push_back({role, content_of(message["content"]), message["name"].text(),
                                  message["reasoning_content"].text()});
    });
  }
}

void read_prompt(const Json& value, ApiRequest& request) {
  const std::span<const Json> items = value.items();
  const bool is_batch_of_one = value.is_array() && items.size() == 1 && !items.front().count();
  const Json& prompt = is_batch_of_one ? items.front() : value;
  if (prompt.is_string()) {
    request.prompt = prompt.text();
    return;
  }
  for (const Json& item : prompt.items()) {
    const uint64_t id = item.count().value_or(UINT64_MAX);
    if (id <= INT32_MAX) request.prompt_ids.push_back(static_cast<Token>(id));
  }
  if (!prompt.is_array() || request.prompt_ids.empty() ||
      request.prompt_ids.size() != prompt.items().size()) {
    fail_usage("is not one string or one array of token ids; send one prompt at a time");
  }
}

void read_max_tokens(const Json& value, ApiRequest& request) {
  const std::optional<uint64_t> count = value.number() == -1 ? kUnlimited : whole(value).count();
  if (!count) fail_usage("is not valid; give a whole number, or -1 for no limit");
  request.max_tokens = *count;
}

void read_seed(const Json& value, ApiRequest& request) {
  const bool is_negative = value.text().starts_with('-');
  const std::optional<uint64_t> size =
      whole({value.kind(), value.text().substr(is_negative ? 1 : 0)}).count();
  if (!size) fail_usage("is not valid; give a whole number of at most 64 bits");
  if (value.number() != -1) request.sampling.seed = is_negative ? -*size : *size;
}

void read_stop(const Json& value, ApiRequest& request) {
  for (const Json& stop : value.is_array() ? value.items() : std::span(&value, 1)) {
    if (!stop.is_string() || stop.text().empty() || stop.text().size() > kLongestStopText ||
        request.stop_texts.size() == kMostStopTexts) {
      fail_usage("is not valid; give at most {} strings of 1 to {} bytes", kMostStopTexts,
                 kLongestStopText);
    }
    request.stop_texts.push_back(stop.text());
  }
}

void read_stream(const Json& value, ApiRequest& request) { request.is_streamed = flag_of(value); }

void read_stream_options(const Json& value, ApiRequest& request) {
  if (!value.is_object()) fail_usage("is not valid; give an object");
  within("include_usage", [&] { request.streams_usage = flag_of(value["include_usage"]); });
}

void read_return_token_ids(const Json& value, ApiRequest& request) {
  request.returns_token_ids = flag_of(value);
}

struct Field {
  std::string_view name;
  void (*read)(const Json& value, ApiRequest& request);
  std::optional<Endpoint> only;  // such a field is also required there
};

// In the order in which they are read, so max_completion_tokens overrides its older name.
constexpr std::array kFields{
    Field{"messages", read_messages, Endpoint::kChat},
    Field{"prompt", read_prompt, Endpoint::kText},
    Field{"max_tokens", read_max_tokens},
    Field{"max_completion_tokens", read_max_tokens},
    Field{"seed", read_seed},
    Field{"stop", read_stop},
    Field{"stream", read_stream},
    Field{"stream_options", read_stream_options},
    Field{"return_token_ids", read_return_token_ids},
};

void refuse_if_unsupported(std::string_view name, const Json& value) {
  if (value.is_null() || std::ranges::count(kFields, name, &Field::name) != 0 ||
      std::ranges::count(kSamplingSettings, name, &SamplingSetting::field) != 0 ||
      std::ranges::count(kIgnoredFields, name) != 0) {
    return;
  }
  const std::string spelling = JsonWriter().value(value).finish();
  std::string_view allowed;
  for (const auto& [field, neutral] : kNeutralValues) {
    if (field == name && (neutral == spelling || std::string(neutral) + ".0" == spelling)) return;
    if (field == name) allowed = neutral;
  }
  fail_usage("{}: is not supported; leave it out{}{}", name, allowed.empty() ? "" : ", or give ",
             allowed);
}

Json parse_body(std::string_view body) {
  try {
    return Json::parse(body, std::string(kRequestBody));
  } catch (const Error& error) {
    // Its remedy is for files.
    const std::string_view message = error.what();
    fail_usage("{}; correct it", message.substr(0, message.rfind(';')));
  }
}

}  // namespace

ApiRequest parse_request(Endpoint endpoint, std::string_view body,
                         const SamplingOptions& defaults) {
  const Json json = parse_body(body);
  for (size_t i = 0; i < json.keys().size(); ++i) {
    refuse_if_unsupported(json.keys()[i], json.items()[i]);
  }
  const bool is_chat = endpoint == Endpoint::kChat;
  ApiRequest request{.endpoint = endpoint,
                     .max_tokens = is_chat ? kUnlimited : kDefaultTextTokens,
                     .sampling = defaults};
  for (const Field& field : kFields) {
    const Json& value = json[field.name];
    if (value.is_null() && field.only == endpoint) {
      fail_usage("{}: is required; add it", field.name);
    }
    if (value.is_null()) continue;
    if (field.only && field.only != endpoint) {
      fail_usage("{}: is not for this path; send it to /v1/{}completions", field.name,
                 is_chat ? "" : "chat/");
    }
    within(field.name, [&] { field.read(value, request); });
  }
  for (const SamplingSetting& setting : kSamplingSettings) {
    const Json& value = json[setting.field];
    if (value.is_null()) continue;
    within(setting.field, [&] { setting.set(request.sampling, value.number()); });
  }
  if (is_chat && request.messages.empty()) fail_usage("messages: is empty; give at least one");
  return request;
}

}  // namespace kconv
