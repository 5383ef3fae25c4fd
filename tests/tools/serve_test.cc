// krun serve, on a free port of this machine. tests/peers tries OpenAI's own client.
#include <arpa/inet.h>
#include <httplib.h>

#include <csignal>
#include <future>

#include "formats/json_writer.h"
#include "tests/support/files.h"
#include "tests/support/process.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

constexpr const char* kChat = "/v1/chat/completions";
constexpr const char* kText = "/v1/completions";
constexpr std::string_view kHi = R"("messages":[{"role":"user","content":"Hi"}])";
// The penalty is a bonus, so the model repeats its prompt and never chooses an end token.
constexpr std::string_view kEndless =
    R"("prompt":"a","max_tokens":-1,"presence_penalty":-100,"repeat_last_n":-1)";

std::string object(std::string_view members, std::string_view more = "") {
  return fmt::format("{{{}{}{}}}", members, more.empty() ? "" : ",", more);
}

std::string spelled(const Json& json) { return JsonWriter().value(json).finish(); }

const Json& choice_of(const Json& answer) {
  require(answer["choices"].items().size() == 1);
  return answer["choices"].items().front();
}

class Serving : public ScratchTest {
 protected:
  void start(const std::string& model = data_path("kimi-k2"), std::vector<std::string> flags = {}) {
    flags.insert(flags.begin(), {"krun", "serve", "-m", model, "--port", "0"});
    server_ = std::make_unique<Process>(flags);
    const std::string line = server_->wait_for("/v1\n").out;
    require(line.starts_with("Listening on http://127.0.0.1:"));
    port_ = std::stoi(line.substr(line.rfind(':') + 1));
  }

  // Whatever a test did, the server has survived it, and stops without a sanitizer's report.
  void TearDown() override {
    if (!server_) return;
    EXPECT_EQ(client().Get("/v1/models").error(), httplib::Error::Success);
    server_->send(SIGTERM);
    const Outcome outcome = server_->wait();
    EXPECT_EQ(outcome.status, 0) << outcome.err;
  }

  httplib::Client client() const {
    httplib::Client result("127.0.0.1", port_);
    result.set_read_timeout(600);
    return result;
  }

  static Json json_of(const httplib::Result& result, int status) {
    require(static_cast<bool>(result));
    EXPECT_EQ(result->status, status) << result->body;
    EXPECT_EQ(result->get_header_value("Content-Type"), "application/json");
    return Json::parse(result->body, "the answer");
  }

  Json post(const char* target, const std::string& body, int status = 200) const {
    return json_of(client().Post(target, body, "application/json"), status);
  }

  std::vector<Json> events_of(const char* target, const std::string& body) const {
    const httplib::Result result = client().Post(target, body, "application/json");
    require(static_cast<bool>(result));
    EXPECT_EQ(result->get_header_value("Content-Type"), "text/event-stream");
    std::vector<Json> events;
    for (std::string_view rest = result->body; rest != "data: [DONE]\n\n";) {
      const size_t end = rest.find("\n\n");
      require(rest.starts_with("data: ") && end != std::string_view::npos);
      events.push_back(Json::parse(rest.substr(6, end - 6), "an event"));
      rest.remove_prefix(end + 2);
    }
    return events;
  }

  // Calls `receive` with each part of an endless stream, until that returns false.
  void stream_endlessly(const std::function<bool(std::string_view)>& receive) const {
    httplib::Request request;
    request.method = "POST";
    request.path = kText;
    request.body = object(kEndless, R"("stream":true)");
    request.content_receiver = [&](const char* data, size_t size, uint64_t, uint64_t) {
      return receive({data, size});
    };
    client().send(request);
  }

  std::unique_ptr<Process> server_;
  int port_ = 0;
};

TEST_F(Serving, ListsItsModel) {
  start();
  const Json list = json_of(client().Get("/v1/models"), 200);
  EXPECT_EQ(list["object"].text(), "list");
  ASSERT_EQ(list["data"].items().size(), 1);
  EXPECT_EQ(list["data"].items()[0]["id"].text(), "kimi-k2");
}

TEST_F(Serving, AnswersAsTheCommandLineDoes) {
  start();
  const Json expected =
      run({"krun", "-m", data_path("kimi-k2"), "--chat", "--system", "Be brief", "-p", "Hi you",
           "-n", "9", "--temp", "2", "--top-k", "50", "-s", "7", "--json"})
          .json();
  const Json answer = post(kChat, R"({"model":"any","messages":[
      {"role":"developer","content":"Be brief"},
      {"role":"user","content":[{"type":"text","text":"Hi "},{"type":"text","text":"you"}]}],
      "max_completion_tokens":9.0,"max_tokens":2,"temperature":2,"top_k":50,"seed":7.0,"n":1,"tools":[],
      "stop":null,"response_format":{"type": "text"},"return_token_ids":true})");
  const Json& choice = choice_of(answer);
  EXPECT_EQ(answer["object"].text(), "chat.completion");
  EXPECT_EQ(spelled(choice["prompt_token_ids"]), spelled(expected["prompt_ids"]));
  EXPECT_EQ(choice["message"]["role"].text(), "assistant");
  EXPECT_EQ(choice["message"]["content"].text(), expected["text"].text());
  EXPECT_EQ(choice["finish_reason"].text(), "length");
  EXPECT_EQ(answer["usage"]["completion_tokens"].count(), 9);
  EXPECT_EQ(answer["usage"]["total_tokens"].count(), expected["prompt_ids"].items().size() + 9);
}

TEST_F(Serving, StreamsTheSameText) {
  start(data_path("kimi-k3"), {"--temp", "1000", "--seed", "1"});
  for (const bool is_chat : {true, false}) {
    const char* target = is_chat ? kChat : kText;
    const std::string members =
        fmt::format(R"({},"max_tokens":20)", is_chat ? kHi : R"("prompt":["Hi"])");
    const Json whole = post(target, object(members));
    std::vector<Json> events = events_of(
        target, object(members, R"("stream":true,"stream_options":{"include_usage":true})"));
    EXPECT_EQ(spelled(events.back()["usage"]), spelled(whole["usage"]));
    EXPECT_EQ(spelled(events.back()["choices"]), "[]");
    events.pop_back();
    std::string text;
    for (const Json& event : events) {
      const Json& choice = choice_of(event);
      text += (is_chat ? choice["delta"]["reasoning_content"] : choice["text"]).text();
      EXPECT_EQ(choice["finish_reason"].is_null(), &event != &events.back());
    }
    const Json& choice = choice_of(whole);
    EXPECT_THAT(text, Not(IsEmpty()));
    EXPECT_EQ(text, (is_chat ? choice["message"]["reasoning_content"] : choice["text"]).text());
  }
}

TEST_F(Serving, EndsAtAStopTextAnEndTokenOrAFullContext) {
  start(data_path("kimi-k2"), {"-c", "6"});
  const auto ending = [&](const std::string& body) {
    const Json answer = post(kText, body);
    return choice_of(answer)["text"].text() + " " + choice_of(answer)["finish_reason"].text();
  };
  EXPECT_EQ(ending(object(kEndless)), "aaaaaa length");
  EXPECT_EQ(ending(object(kEndless, R"("stop":["b","aaa"])")), " stop");
  EXPECT_EQ(ending(object(kEndless, R"("stop":"aab")")), "aaaaaa length");
  EXPECT_EQ(ending(object(kEndless, R"("prompt":[514])")), " stop");
  const Json error = post(kText, R"({"prompt":[1,2,3,4,5,6,7],"stream":true})", 400)["error"];
  EXPECT_EQ(error["code"].text(), "context_length_exceeded");
  EXPECT_THAT(error["message"].text(), HasSubstr("7 tokens do not fit in a context of 6"));
}

TEST_F(Serving, ReusesTheCacheForAPromptThatExtendsTheLast) {
  start();
  const auto cached = [&](const std::string& ids) {
    const Json answer = post(kText, R"({"max_tokens":1,"prompt":)" + ids + "}");
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"].count();
  };
  EXPECT_EQ(cached("[1,2,3]"), 0);
  EXPECT_EQ(cached("[[1,2,3,4,5]]"), 3);
  EXPECT_EQ(cached("[1,2,9,4,5,6]"), 0);
}

TEST_F(Serving, RefusesABadRequestByItsField) {
  start();
  const auto expect_refusal = [&](const char* target, const std::string& body,
                                  std::string_view field) {
    const Json error = post(target, body, 400)["error"];
    EXPECT_EQ(error["param"].text(), field) << body;
    EXPECT_EQ(error["type"].text(), "invalid_request_error");
    EXPECT_THAT(error["message"].text(), testing::MatchesRegex(".*: .*; .*"));
  };
  for (const std::string& body : std::vector<std::string>{
           "", "[]", "{", R"({"a":})", "{} x", "{\"a\":\"\xFF\"}", R"({"a":"\ud800"})",
           "{\"a\":" + std::string(5000, '[') + std::string(5000, ']') + "}"}) {
    expect_refusal(kChat, body, "");
  }
  for (const std::string_view member :
       {R"("n":2)",
        R"("tools":[{"type":"function"}])",
        R"("logprobs":true)",
        R"("grammar":"x")",
        R"("response_format":{"type":"json_object"})",
        R"("prompt":"Hi")",
        R"("temperature":-1)",
        R"("temperature":"1")",
        R"("top_p":NaN)",
        R"("max_tokens":1.5)",
        R"("max_tokens":-2)",
        R"("seed":"1")",
        R"("seed":1e30)",
        R"("stop":[""])",
        R"("stop":1)",
        R"("stream":"yes")",
        R"("stream_options":1)",
        R"("messages":[])",
        R"("messages":"Hi")",
        R"("messages":[1])",
        R"("messages":[{"role":"user"}])",
        R"("messages":[{"role":"tool","content":"1"}])",
        R"("messages":[{"role":"user","content":[{"type":"image_url"}]}])"}) {
    expect_refusal(kChat, object(kHi, member), member.substr(1, member.find('"', 1) - 1));
  }
  for (const char* prompt : {"null", "1", "[]", "[768]", "[-1]", R"(["a","b"])", R"({"a":1})"}) {
    expect_refusal(kText, fmt::format(R"({{"prompt":{}}})", prompt), "prompt");
  }
  EXPECT_THAT(json_of(client().Get(kChat), 404)["error"]["message"].text(), HasSubstr("use POST"));
  post("/v1/embeddings", "{}", 404);
}

TEST_F(Serving, TakesJsonOfAnyTypeUpToItsLimit) {
  start();
  const std::string body = R"({"prompt":"a","max_tokens":1})";
  // This type is what curl -d sends.
  json_of(
      client().Post(kText, body + std::string(10'000, ' '), "application/x-www-form-urlencoded"),
      200);
  json_of(client().Post(kText, httplib::MultipartFormDataItems{{"prompt", "a"}}), 415);
  const std::string large = body + std::string(size_t{8} << 20, ' ');
  EXPECT_THAT(post(kText, large, 413)["error"]["message"].text(), HasSubstr("the limit is"));
  const auto in_chunks = [&](size_t, httplib::DataSink& sink) {
    sink.write(large.data(), large.size());
    sink.done();
    return true;
  };
  json_of(client().Post(kText, in_chunks, "application/json"), 413);
}

TEST_F(Serving, StopsComputingForAClientThatHangsUp) {
  start();
  stream_endlessly([](std::string_view) { return false; });
  EXPECT_THAT(server_->wait_for("krun: ").err, HasSubstr("the client hung up"));
}

TEST_F(Serving, NoticesAHangUpWithoutStreaming) {
  start();
  httplib::Client impatient = client();
  impatient.set_read_timeout(0, 1000);
  EXPECT_FALSE(impatient.Post(kText, object(kEndless), "application/json"));
  EXPECT_THAT(server_->wait_for("krun: ").err, HasSubstr("the client hung up"));
}

TEST_F(Serving, GivesClientsThatComeTogetherTheirOwnAnswers) {
  start();
  const auto ask = [&](int token) {
    return spelled(
        post(kText, fmt::format(R"({{"prompt":[{}],"max_tokens":4}})", token))["choices"]);
  };
  const std::array alone{ask(0), ask(1), ask(2), ask(3)};
  std::vector<std::future<std::string>> answers;
  for (int token = 0; token < 4; ++token) {
    answers.push_back(std::async(std::launch::async, ask, token));
  }
  for (int token = 0; token < 4; ++token) EXPECT_EQ(answers[token].get(), alone[token]);
}

TEST_F(Serving, EndsAStreamWithAnErrorWhenInterrupted) {
  start();
  std::string received;
  stream_endlessly([&](std::string_view part) {
    if (received.empty()) server_->send(SIGINT);
    received += part;
    return true;
  });
  EXPECT_THAT(received, AllOf(HasSubstr("the server is stopping"), Not(HasSubstr("[DONE]"))));
  EXPECT_EQ(std::exchange(server_, nullptr)->wait().status, 0);
}

TEST_F(Serving, ReportsABrokenModelAsItsOwnFault) {
  const std::string model = copy_of("kimi-k2");
  patch_tensor(model, "model.norm.weight", std::string(64, '\x7F'));
  write_file(model + "/chat_template.jinja", "{{ + }}");
  start(model);
  EXPECT_THAT(post(kChat, object(kHi), 400)["error"]["message"].text(),
              HasSubstr("--chat-template"));
  for (int again = 0; again < 2; ++again) {
    EXPECT_EQ(post(kText, R"({"prompt":"a"})", 500)["error"]["type"].text(), "server_error");
  }
}

TEST_F(Serving, AnswersOnlyThisMachinesPages) {
  start();
  for (const auto& [name, value, status] :
       std::initializer_list<std::tuple<const char*, const char*, int>>{
           {"Host", "LocalHost:8080", 200},
           {"Host", "[::1]:8080", 200},
           {"Origin", "http://localhost:3000", 200},
           {"Origin", "https://127.0.0.1", 200},
           {"Host", "page.example", 403},
           {"Host", "127.0.0.1.page.example:8080", 403},
           {"Origin", "http://page.example", 403},
           {"Origin", "http://localhost.page.example", 403},
           {"Origin", "null", 403}}) {
    SCOPED_TRACE(value);
    const httplib::Headers headers{{name, value}};
    json_of(client().Get("/v1/models", headers), status);
    json_of(client().Post(kText, headers, R"({"prompt":"In","max_tokens":1})", "text/plain"),
            status);
  }
}

TEST_F(Serving, LetsManyClientsConnectAtOnce) {
  start();
  const sockaddr_in address{AF_INET, htons(static_cast<uint16_t>(port_)), {htonl(INADDR_LOOPBACK)}};
  const timeval patience{.tv_sec = 60};
  server_->send(SIGSTOP);
  for (int i = 0; i < 64 && !HasFailure(); ++i) {
    const int socket = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    ::setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    EXPECT_EQ(::connect(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
    ::close(socket);
  }
  server_->send(SIGCONT);
}

TEST_F(Serving, IsNotHeldUpByClientsThatSendSlowly) {
  start();
  const sockaddr_in address{AF_INET, htons(static_cast<uint16_t>(port_)), {htonl(INADDR_LOOPBACK)}};
  std::vector<int> sockets;
  const auto send_to_all = [&](std::string_view text) {
    for (const int socket : sockets) ::send(socket, text.data(), text.size(), MSG_NOSIGNAL);
  };
  // They never finish their headers, and never pause for long enough to be dropped.
  const auto send_until_done = [&](const auto& work) {
    auto result = std::async(std::launch::async, work);
    while (result.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) {
      send_to_all("X: 1\r\n");
    }
    return result.get();
  };
  const std::string_view line = "POST /v1/completions HTTP/1.1\r\n";
  for (size_t i = 0; i <= CPPHTTPLIB_THREAD_POOL_COUNT; ++i) {
    sockets.push_back(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    ASSERT_EQ(
        ::connect(sockets.back(), reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
    ::send(sockets.back(), line.data(), line.size(), MSG_NOSIGNAL);
  }
  send_until_done([&] { return post(kText, R"({"prompt":"In","max_tokens":1})"); });
  server_->send(SIGTERM);
  EXPECT_EQ(send_until_done([&] { return server_->wait().status; }), 0);
  server_.reset();
  for (const int socket : sockets) ::close(socket);
}

TEST_F(Serving, RefusesAPortThatIsInUse) {
  start();
  const Outcome second =
      run({"krun", "serve", "-m", data_path("kimi-k2"), "--port", std::to_string(port_)});
  EXPECT_EQ(second.status, 4);
  EXPECT_THAT(second.err, HasSubstr("is in use on 127.0.0.1; choose another"));
}

}  // namespace
}  // namespace kconv
