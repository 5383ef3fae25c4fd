// Prompts and replies, on a vocabulary of single bytes. tests/peers checks the real templates.
#include "runtime/chat/chat.h"

#include "formats/vocabulary/byte_map.h"
#include "formats/vocabulary/plain_text.h"
#include "runtime/chat/reply_reader.h"
#include "runtime/completion.h"
#include "runtime/cpu/cpu_backend.h"
#include "tests/support/files.h"

namespace kconv {
namespace {

constexpr Token kFirstAdded = 256;

// With the markers of the formats of these names.
Vocabulary vocabulary_of(std::string_view names, const std::string& source = "",
                         int32_t marker_type = kControlToken) {
  Vocabulary vocabulary{.pre_tokenizer = "gpt-2"};
  const auto add = [&](std::string_view text, int32_t type) {
    vocabulary.tokens.emplace_back(text);
    vocabulary.types.push_back(type);
  };
  for (Token byte = 0; byte < kFirstAdded; ++byte) {
    add(spell_bytes(std::string(1, static_cast<char>(byte))), kNormalToken);
  }
  add("<s>", kControlToken);
  add(kThinkStart, kUserDefinedToken);
  add(kThinkEnd, kUserDefinedToken);
  while (!names.empty()) {
    for (std::string_view rest = find_chat_format(take_word(names)).markers; !rest.empty();) {
      const std::string_view marker = take_word(rest);
      if (marker != "<s>") add(marker, marker_type);
    }
  }
  vocabulary.special_ids["bos"] = kFirstAdded;
  if (!source.empty()) vocabulary.chat_templates["default"] = source;
  return vocabulary;
}

std::vector<Message> dialogue() {
  return {{kUserRole, " Hi\n"}, {kAssistantRole, "Yes?", "", "Hm"}, {kUserRole, "Bye"}};
}

// Also checks that each marker is one token. Without a template, the format is forced.
std::string prompt_of(std::string_view name, const std::string& source,
                      const std::vector<Message>& messages = dialogue(),
                      std::optional<bool> thinks = std::nullopt) {
  const Tokenizer tokenizer(vocabulary_of(name, source), "model");
  const Chat chat(tokenizer, {source.empty() ? &find_chat_format(name) : nullptr, thinks});
  const std::vector<Token> tokens = chat.prompt(messages, "model").tokens;
  std::string text;
  for (const Token token : tokens) text += tokenizer.vocabulary().tokens[token];
  EXPECT_EQ(tokenizer.encode(text), tokens);
  return text;
}

constexpr const char* kEditedChatMl = R"({{ bos_token }}{% for m in messages %}
<|im_start|>{{ m.role | replace("assistant", "model") }}: {{ m.content }} /no_think<|im_end|>
{%- endfor %}{{ "<|im_start|>model: " if add_generation_prompt }}
{%- if enable_thinking %}<think>
{% endif %})";

TEST(Chat, RunsTheModelsOwnTemplate) {
  EXPECT_EQ(prompt_of("chatml", kEditedChatMl),
            "<s><|im_start|>user:  Hi\n /no_think<|im_end|><|im_start|>model: Yes? /no_think"
            "<|im_end|><|im_start|>user: Bye /no_think<|im_end|><|im_start|>model: ");
  EXPECT_THAT(prompt_of("chatml", kEditedChatMl, dialogue(), true),
              testing::EndsWith("model: <think>\n"));
}

TEST(Chat, LearnsFromATemplateHowToReadTheReply) {
  const Tokenizer tokenizer(vocabulary_of("chatml llama3", R"(
{%- for m in messages %}<|im_start|>{{ m.content }} <|eot_id|><|im_end|>{% endfor %}
{{- "<think>\n" if add_generation_prompt and thinking }})"),
                            "model");
  for (const bool thinks : {false, true}) {
    const ReplyMarkup reply = Chat(tokenizer, {.thinks = thinks})
                                  .prompt({{{kUserRole, "<think>"}}}, "model")
                                  .reply.value_or(ReplyMarkup{});
    EXPECT_EQ(reply.end_of_turn, tokenizer.find_added("<|eot_id|>"));
    EXPECT_EQ(reply.starts_in_reasoning, thinks);
  }
}

TEST(Chat, GivesATemplatesFaultsWithTheirLine) {
  for (const auto& [source, cause] : std::map<std::string, std::string>{
           {"a\n{% if %}", "model: line 2 of its chat template cannot be read"},
           {"a\nb\n{{ raise_exception('No') }}", "stops at line 3: No"},
           {"{{ 'a' * 2000000 }}", "far more than the messages"},
           {"{# nothing #}", "it writes nothing"}}) {
    EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { prompt_of("chatml", source); }),
                AllOf(HasSubstr(cause), HasSubstr("--chat-template")));
  }
}

TEST(Chat, WritesTheNamedFormats) {
  const std::vector<Message> messages{
      {kSystemRole, "A"}, {kUserRole, "Hi "}, {kAssistantRole, "x</think>\nYes"}, {kUserRole, "B"}};
  EXPECT_EQ(prompt_of("chatml", ""),
            "<|im_start|>user\n Hi\n<|im_end|>\n<|im_start|>assistant\nYes?<|im_end|>\n"
            "<|im_start|>user\nBye<|im_end|>\n<|im_start|>assistant\n");
  EXPECT_THAT(prompt_of("qwen3", "", messages, false),
              testing::EndsWith("assistant\nYes<|im_end|>\n<|im_start|>user\nB<|im_end|>\n"
                                "<|im_start|>assistant\n<think>\n\n</think>\n\n"));
  EXPECT_EQ(prompt_of("llama3", "", {{kUserRole, "\u3000Hi\u00A0\n"}}),
            "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n");
  EXPECT_EQ(prompt_of("deepseek3", "", {{kSystemRole, "A"}, {kUserRole, "Hi"}, {kSystemRole, "B"}}),
            "<｜begin▁of▁sentence｜>A\n\nB<｜User｜>Hi<｜Assistant｜>");
  EXPECT_THAT(
      prompt_of("deepseek3", "", dialogue(), true),
      testing::EndsWith("</think>Yes?<｜end▁of▁sentence｜><｜User｜>Bye<｜Assistant｜><think>"));
  EXPECT_EQ(prompt_of("kimi-k2", ""),
            "<|im_user|>user<|im_middle|> Hi\n<|im_end|><|im_assistant|>assistant<|im_middle|>"
            "<think></think>Yes?<|im_end|><|im_user|>user<|im_middle|>Bye<|im_end|>"
            "<|im_assistant|>assistant<|im_middle|>");
  EXPECT_EQ(prompt_of("mistral", "", messages),
            "<s>[INST]Hi [/INST]x</think>\nYes</s>[INST]A\n\nB[/INST]");
}

TEST(Chat, WritesKimiK3WithOrWithoutThinking) {
  EXPECT_EQ(prompt_of("kimi-k3", "", {{kUserRole, "Hi", "A&\"B"}}, false),
            R"(<|open|>message role="user" name="A&amp;&quot;B"<|sep|>Hi<|close|>message<|sep|>)"
            R"(<|end_of_msg|><|open|>message role="assistant"<|sep|><|open|>response<|sep|>)");
  EXPECT_THAT(
      prompt_of("kimi-k3", ""),
      AllOf(testing::StartsWith(R"(<|open|>message role="system" type="thinking-effort")"),
            HasSubstr("<|open|>think<|sep|>Hm<|close|>think<|sep|><|open|>response<|sep|>Yes?"),
            testing::EndsWith("<|open|>think<|sep|>")));
}

// `source` has markers of the format of that name.
void expect_inert_messages(std::string_view name, const std::string& source) {
  // Some converters type markers as user-defined, which is otherwise always recognised.
  for (const int32_t type : {kControlToken, kUserDefinedToken}) {
    const ChatFormat& format = find_chat_format(name);
    const Tokenizer tokenizer(vocabulary_of(name, source, type), "model");
    const Chat chat(tokenizer, {source.empty() ? &format : nullptr});
    const auto added_tokens = [&](const std::string& text) {
      const std::vector<Message> messages{
          {kSystemRole, text}, {kAssistantRole, text, text, text}, {kUserRole, text, text}};
      std::vector<Token> tokens = chat.prompt(messages, "model").tokens;
      std::erase_if(tokens, [](Token token) { return token < kFirstAdded; });
      return tokens;
    };
    for (const std::string& text : {fmt::format("<s>{}", format.markers), std::string("s")}) {
      EXPECT_EQ(added_tokens(text), added_tokens("text")) << name << source;
    }
  }
}

TEST(Chat, NoTextBecomesAMarkerOrAControlToken) {
  for (const ChatFormat& format : chat_formats()) expect_inert_messages(format.name, "");
  for (const char* use : {"m.content | upper | lower", "m | tojson", "[m.content]",
                          "'%s' % m.content", "'{}'.format(m.content)", "m.content[::-1][::-1]",
                          "m.content.split() | join", "'<' ~ m.content ~ '>'",
                          "strftime_now(m.content)", "m.content | list | join | title | lower"}) {
    expect_inert_messages(
        "chatml",
        fmt::format("{{% for m in messages %}}<|im_start|>{{{{ {} }}}}{{% endfor %}}", use));
  }
}

TEST(Chat, NoTextBecomesTheUnknownToken) {
  Vocabulary vocabulary = vocabulary_of("chatml");
  vocabulary.types[kFirstAdded] = kUnknownToken;
  const Tokenizer tokenizer(vocabulary, "model");
  EXPECT_THAT(Chat(tokenizer).prompt({{{kUserRole, "<s>"}}}, "model").tokens,
              Not(testing::Contains(kFirstAdded)));
}

TEST(Chat, PlainTextKeepsOnlyUserDefinedTokens) {
  const Tokenizer tokenizer(vocabulary_of(""), "model");
  EXPECT_THAT(tokenizer.encode_plain("<s><think>"), ElementsAre('<', 's', '>', kFirstAdded + 1));
  EXPECT_EQ(tokenizer.added_bos(), std::nullopt);
}

TEST(Chat, IsNamedByTheTemplateAndOtherwiseByTheVocabulary) {
  const auto name_of = [](const std::string& source, const ChatOptions& options = {}) {
    const Tokenizer tokenizer(vocabulary_of("llama3 chatml", source), "model");
    return Chat(tokenizer, options).name();
  };
  EXPECT_EQ(name_of(""), "chatml");
  EXPECT_EQ(name_of("<|start_header_id|>"), "llama3");
  EXPECT_EQ(name_of("[INST]"), "jinja");
  EXPECT_EQ(name_of("{{", {&find_chat_format("llama3")}), "llama3");
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { name_of("", {&find_chat_format("kimi-k2")}); }),
              HasSubstr("needs the token <|im_middle|>"));
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { name_of("", {.thinks = false}); }),
              HasSubstr("--reasoning"));
  const Tokenizer bare(vocabulary_of(""), "model");
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { const Chat chat(bare); }),
              HasSubstr("--chat-template kimi-k3, "));
}

// The reasoning, a bar, and the answer.
std::string parts_of(std::string_view name, bool starts_in_reasoning, std::string_view reply) {
  const Tokenizer tokenizer(vocabulary_of(name), "model");
  ReplyReader reader(tokenizer, {{}, name == "kimi-k3", starts_in_reasoning});
  std::array<std::string, 2> parts;
  for (const Token token : tokenizer.encode(reply)) {
    const std::string_view bytes = reader.read(token);
    parts.at(reader.is_reasoning() ? 0 : 1) += bytes;
  }
  return parts[0] + "|" + parts[1];
}

TEST(Chat, TellsReasoningFromTheAnswer) {
  EXPECT_EQ(parts_of("kimi-k2", false, "<think>Hm</think>Use <think>"), "Hm|Use <think>");
  EXPECT_EQ(parts_of("deepseek3", true, "Hm\n</think>\n\nYes\n"), "Hm\n|Yes\n");
  EXPECT_EQ(parts_of("chatml", false, "\n<think>Hm</think>Yes"), "Hm|\nYes");
  EXPECT_EQ(parts_of("chatml", false, "\nYes"), "|\nYes");
  EXPECT_EQ(parts_of("kimi-k3", true,
                     "Hm<|close|>think<|sep|><|open|>response<|sep|>Yes<|close|>response<|sep|>"
                     "<|close|>message<|sep|>"),
            "Hm|Yes");
}

class Completing : public testing::Test {
 protected:
  Completion continued(const std::vector<Token>& prompt, size_t count) {
    return complete(sequence_, tokenizer_, {.prompt = {prompt}, .options = {count}});
  }

  const LoadedModel loaded_{system_files(), data_path("kimi-k2")};
  const Tokenizer tokenizer_{loaded_.vocabulary(), "model"};
  const std::unique_ptr<Backend> backend_ = make_cpu_backend({});
  Sequence sequence_{loaded_, *backend_, 600};
};

TEST_F(Completing, KeepsTheCacheOnlyForAPromptThatExtendsIt) {
  std::vector<Token> prompt = tokenizer_.encode("Hello, world!");
  const std::vector<Token> whole = continued(prompt, 6).tokens;
  EXPECT_EQ(continued(prompt, 3).cached_tokens, 0);
  prompt.insert(prompt.end(), whole.begin(), whole.begin() + 3);
  const Completion rest = continued(prompt, 3);
  EXPECT_EQ(rest.cached_tokens, prompt.size() - 1);
  EXPECT_EQ(rest.tokens, std::vector(whole.begin() + 3, whole.end()));
  EXPECT_EQ(continued({sequence_.tokens().begin(), sequence_.tokens().end()}, 1).cached_tokens, 0);
}

TEST_F(Completing, StopsAtTheFormatsEndOfTurn) {
  // This vocabulary's EOS is another token. The penalty is a bonus that makes the model repeat.
  CompletionRequest request{.prompt = {tokenizer_.encode("<|im_user|>")},
                            .options = {2, {.presence_penalty = -100}}};
  EXPECT_EQ(complete(sequence_, tokenizer_, request).reason, StopReason::kLength);
  request.prompt.reply = {tokenizer_.find_added("<|im_user|>")};
  EXPECT_EQ(complete(sequence_, tokenizer_, request).reason, StopReason::kEndToken);
}

TEST_F(Completing, DropsSentencePiecesSpaceOnlyWhereATextBegins) {
  Vocabulary vocabulary{.space_prefix = SpacePrefix::kEveryPart};
  vocabulary.tokens.assign(tokenizer_.vocabulary().tokens.size(), "▁a");
  vocabulary.types.assign(vocabulary.tokens.size(), kNormalToken);
  vocabulary.scores.resize(vocabulary.tokens.size());
  vocabulary.types[1] = kControlToken;
  const Tokenizer pieces(vocabulary, "model");
  const auto text_after = [&](Token prompt, std::optional<ReplyMarkup> reply) {
    return complete(sequence_, pieces, {{{prompt}, reply}, {2}}).text;
  };
  EXPECT_EQ(text_after(1, std::nullopt), "a a");
  EXPECT_EQ(text_after(2, std::nullopt), " a a");
  EXPECT_EQ(text_after(2, ReplyMarkup{}), "a a");
}

TEST_F(Completing, CanBeCancelledBetweenTheLayersOfAPrompt) {
  CompletionRequest request{.prompt = {std::vector<Token>(20, 'a')}};
  int questions = 0;
  request.options.is_cancelled = [&] { return ++questions == 3; };
  const Completion cancelled = complete(sequence_, tokenizer_, request);
  EXPECT_EQ(cancelled.reason, StopReason::kCancelled);
  EXPECT_THAT(cancelled.tokens, IsEmpty());
  EXPECT_EQ(continued(request.prompt.tokens, 1).cached_tokens, 0);
}

}  // namespace
}  // namespace kconv
