// krun's text and chats, as users run them.
#include "formats/json_writer.h"
#include "tests/support/files.h"
#include "tests/support/process.h"

namespace kconv {
namespace {

class Generating : public ScratchTest {
 protected:
  static Outcome krun(std::vector<std::string> flags, const std::string& prelude = ":") {
    flags.insert(flags.begin(), {"krun", "-m", data_path("kimi-k2"), "-n", "8"});
    return Process(flags, prelude).wait();
  }

  static std::string member(const std::string& name, std::vector<std::string> flags) {
    flags.emplace_back("--json");
    return JsonWriter().value(krun(flags).json()[name]).finish();
  }
};

TEST_F(Generating, TakesLlamaCppsSpellings) {
  const std::string greedy = member("ids", {"-p", "Hello"});
  const std::string sampled = member("ids", {"--prompt", "Hello", "--temp", "5", "--seed", "1"});
  EXPECT_NE(sampled, greedy);
  EXPECT_EQ(member("ids", {"-p", "Hello", "--temperature", "5", "-s", "1", "--top-k", "-1"}),
            sampled);
  for (const auto& [flag, value] : std::map<std::string, std::string>{
           {"--top-k", "1"}, {"--top-p", "0"}, {"--min-p", "1"}, {"--min_p", "1"}}) {
    EXPECT_EQ(member("ids", {"-p", "Hello", "--temp", "5", flag, value}), greedy) << flag;
  }
  EXPECT_NE(member("ids", {"-p", "Hello", "--repeat-penalty", "0.01"}), greedy);
  EXPECT_EQ(member("ids", {"-p", "Hello", "--repeat-penalty", "0.01", "--repeat-last-n", "0"}),
            greedy);
  for (const char* text : {"Hello", "Hello\n", "\xEF\xBB\xBFHello\r\n"}) {
    write_file(path("prompt"), text);
    EXPECT_EQ(member("ids", {"-f", path("prompt"), "--ctx-size", "64"}), greedy);
  }
}

TEST_F(Generating, FollowsTheEndTokensAndSuppressedTokensOfGenerationConfig) {
  const std::string source = copy_of("kimi-k2");
  for (const bool is_chat : {false, true}) {
    const auto reply = [&](const std::string& settings) {
      write_file(source + "/generation_config.json", settings);
      std::vector<std::string> words{"krun", "-m", source, "-p", "Hello", "-n", "1", "--json"};
      if (is_chat) words.emplace_back("--chat");
      return Process(words).wait().json();
    };
    const Json plain = reply("{}");
    ASSERT_EQ(plain["ids"].items().size(), 1);
    const std::string first = plain["ids"].items().front().text();
    EXPECT_EQ(reply(R"({"eos_token_id": [514, )" + first + "]}")["stop"].text(), "end_token");
    const Json other = reply(R"({"suppress_tokens": [)" + first + "]}");
    ASSERT_EQ(other["ids"].items().size(), 1);
    EXPECT_NE(other["ids"].items().front().text(), first);
  }
}

TEST_F(Generating, PrintsOnlyUtf8) {
  // A sixth of this vocabulary is bytes that are not characters.
  const Outcome outcome = krun({"-p", "Hello", "--temp", "1000", "-s", "2"});
  EXPECT_THAT(outcome.out, HasSubstr("\uFFFD"));
  EXPECT_TRUE(is_utf8(outcome.out));
}

TEST_F(Generating, RefusesWhatItCannotDo) {
  for (const auto& [flags, text] : std::map<std::vector<std::string>, std::string>{
           {{"--top-p", "1.5"}, "--top-p: is not valid; give a number from 0 to 1"},
           {{"--top-k", "2.5"}, "--top-k: is not valid; give a whole number"},
           {{"--min_p", "nan"}, "--min-p: is not valid"},
           {{"--repeat-penalty", "0"}, "--repeat-penalty"},
           {{"--system", "Be brief"}, "add --chat"},
           {{"--chat", "--json"}, "--json: is for a single reply"},
           {{"--chat", "--chat-template", "vicuna"}, "choose kimi-k3, kimi-k2"},
           {{"--chat", "-p", "Hi", "--reasoning", "off"}, "has no known switch"},
           {{"--chat", "-p", "Hi", "-c", "4"}, "--ctx-size: 4 has no room"}}) {
    const Outcome outcome = krun(flags);
    EXPECT_EQ(outcome.status, 2) << text;
    EXPECT_THAT(outcome.err,
                AllOf(HasSubstr(text), testing::MatchesRegex("krun: [^\n]*; [^\n]*\n")));
    EXPECT_EQ(outcome.out, "");
  }
}

TEST_F(Generating, ChatsAlikeFromACheckpointAGgufAndASpine) {
  for (const std::string name : {"kimi-k2", "kimi-k3"}) {
    ASSERT_EQ(run({"kconv", "quantize", data_path(name), path(name + ".gguf")}).status, 0);
    ASSERT_EQ(run({"kconv", "extract", data_path(name), path(name)}).status, 0);
    std::vector<std::string> prompts;
    for (const std::string& model : {data_path(name), path(name + ".gguf"), path(name)}) {
      const Json reply =
          run({"krun", "-m", model, "--chat", "-p", "Hi", "-n", "0", "--json"}).json();
      EXPECT_EQ(reply["chat_template"].text(), name);
      prompts.push_back(JsonWriter().value(reply["prompt_ids"]).finish());
    }
    EXPECT_THAT(prompts, testing::Each(prompts.front()));
  }
}

TEST_F(Generating, RepliesToEachLineOfInput) {
  const auto text_of = [](const std::vector<std::string>& flags) {
    return Json::parse("{\"is\":" + member("text", flags) + "}", "text")["is"].text();
  };
  const std::string first = text_of({"--chat", "--system", "Be brief", "-p", "Hi\nthere"});
  const std::string history =
      "<|im_system|>system<|im_middle|>Be brief<|im_end|><|im_user|>user<|im_middle|>Hi\nthere"
      "<|im_end|><|im_assistant|>assistant<|im_middle|><think></think>" +
      first +
      "<|im_end|><|im_user|>user<|im_middle|>Bye<|im_end|><|im_assistant|>assistant<|im_middle|>";
  write_file(path("input"), "Hi\\\r\nthere\r\n \nBye");
  const Outcome outcome = krun({"--chat", "--system-prompt", "Be brief"}, "exec <" + path("input"));
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(outcome.out, first + "\n" + text_of({"-p", history}) + "\n");
  EXPECT_EQ(outcome.err, "");
}

TEST_F(Generating, ReadsAPromptAsItReadsAFile) {
  EXPECT_EQ(krun({"-p", "a\r\nb", "-n", "2"}).out, krun({"-p", "a\nb", "-n", "2"}).out);
  for (const Outcome& outcome :
       {krun({"-p", "caf\xE9 x"}),
        run({"krun", "perplexity", "-m", data_path("kimi-k2"), "-p", "caf\xE9 x"})}) {
    EXPECT_THAT(outcome.err, HasSubstr("is not UTF-8"));
  }
}

}  // namespace
}  // namespace kconv
