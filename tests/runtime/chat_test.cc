// Prompts and replies, on a vocabulary of single bytes. tests/peers checks the real templates.
#include "runtime/chat/chat.h"

#include "formats/vocabulary/byte_map.h"
#include "runtime/chat/reply_reader.h"
#include "runtime/completion.h"
#include "runtime/cpu/cpu_backend.h"
#include "tests/support/files.h"

namespace kconv {
namespace {

constexpr Token kFirstAdded = 256;

Vocabulary vocabulary_of(const std::vector<const ChatFormat*>& formats,
                         const std::string& source = "", int32_t marker_type = kControlToken) {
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
  for (const ChatFormat* format : formats) {
    for (const std::string_view marker : format->markers) {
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

// Also checks that each marker is one token.
std::string prompt_of(const ChatFormat& format, const std::string& source,
                      const std::vector<Message>& messages = dialogue(),
                      std::optional<bool> thinks = std::nullopt) {
  const Tokenizer tokenizer(vocabulary_of({&format}, source), "model");
  const std::vector<Token> tokens = Chat(tokenizer, {.thinks = thinks}).prompt(messages).tokens;
  std::string text;
  for (const Token token : tokens) text += tokenizer.vocabulary().tokens[token];
  EXPECT_EQ(tokenizer.encode(text), tokens);
  return text;
}

TEST(Chat, KnowsNoFormatThatWouldLeaveOutATemplatesOwnWords) {
  const auto format_with = [](const std::string& more) {
    return recognise_chat_format(
        Tokenizer(vocabulary_of({&kChatMlFormat}, "<|im_start|>" + more), "model"));
  };
  for (const char* more :
       {"{% set system = 'You are Ann.' %}", "{{ '你是一个助手' + rest }}",
        "{% if tools %}{% else %}Think it over.{% endif %}",
        "{% set system = 'あなたは誠実な助手です。' %}", "{% set system = 'คุณคือผู้ช่วย' %}"}) {
    EXPECT_EQ(format_with(more), nullptr) << more;
  }
  const Tokenizer wordy(vocabulary_of({&kChatMlFormat}, "<|im_start|>You are Ann."), "model");
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { const Chat chat(wordy, {}); }),
              testing::HasSubstr(R"("You are Ann"; give them with --system)"));
  for (const char* more :
       {"system\nYou are Ann.<|im_end|>", "system\nあなたは誠実な助手です。<|im_end|>",
        "{# This is a comment. #}{{ a if b is none }}",
        "{{ raise_exception('Roles must take turns') }}", "{% set tool_header = 'You may call' %}",
        "{% if tools %}{% if a %}{% else %}You may call{% endif %}these as well{% endif %}"}) {
    EXPECT_EQ(format_with(more), &kChatMlFormat) << more;
  }
}

TEST(Chat, WritesChatMlWithTheTemplatesOwnSystemPrompt) {
  EXPECT_EQ(prompt_of(kChatMlFormat, ""),
            "<|im_start|>user\n Hi\n<|im_end|>\n<|im_start|>assistant\nYes?<|im_end|>\n"
            "<|im_start|>user\nBye<|im_end|>\n<|im_start|>assistant\n");
  const std::string source = R"({{ bos_token + '<|im_start|>system\n' + given + '<|im_end|>' }})"
                             R"({{ '<|im_start|>system\nYou\'re good at C++.<|im_end|>\n' }})";
  EXPECT_THAT(prompt_of(kChatMlFormat, source),
              testing::StartsWith("<s><|im_start|>system\nYou're good at C++.<|im_end|>\n<|im_"));
  EXPECT_EQ(prompt_of(kChatMlFormat, source, {{kSystemRole, ""}}),
            "<s><|im_start|>system\n<|im_end|>\n<|im_start|>assistant\n");
}

// The prompts are Jinja's.
TEST(Chat, ReadsEscapesOnlyInATemplatesStrings) {
  const std::string written = R"(In \\boxed{}\t\u00e9\x21\q, not \neq.<|im_end|>)";
  EXPECT_THAT(prompt_of(kChatMlFormat, R"({{ '<|im_start|>system\n)" + written + "' }}"),
              testing::StartsWith("<|im_start|>system\nIn \\boxed{}\té!\\q, not \neq.<|im_end|>"));
  EXPECT_THAT(prompt_of(kChatMlFormat, "<|im_start|>system\n" + written),
              testing::StartsWith("<|im_start|>system\n" + written));
}

TEST(Chat, WritesLlama3TrimmedAndDated) {
  const std::vector<Message> messages{{kSystemRole, "Be brief. "}, {kUserRole, "\u3000Hi\u00A0\n"}};
  const std::string start = "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n";
  const std::string rest =
      "Be brief.<|eot_id|><|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
      "<|start_header_id|>assistant<|end_header_id|>\n\n";
  EXPECT_EQ(prompt_of(kLlama3Format, "", messages), start + rest);
  const std::string source = R"({% set date_string = "1 May 2020" %}<|start_header_id|>)"
                             R"({{ "Cutting Knowledge Date: 2019\n" }})";
  EXPECT_EQ(prompt_of(kLlama3Format, source, messages),
            start + "Cutting Knowledge Date: 2019\nToday Date: 1 May 2020\n\n" + rest);
}

TEST(Chat, WritesDeepSeekWithSystemMessagesFirst) {
  const std::vector<Message> messages{
      {kSystemRole, "A"}, {kUserRole, "Hi"}, {kAssistantRole, "x</think>Yes?"}, {kSystemRole, "B"}};
  EXPECT_EQ(prompt_of(kDeepSeekFormat, "", messages),
            "<｜begin▁of▁sentence｜>A\n\nB<｜User｜>Hi<｜Assistant｜>x</think>Yes?"
            "<｜end▁of▁sentence｜><｜Assistant｜>");
  EXPECT_THAT(
      prompt_of(kDeepSeekFormat, "<｜User｜> split('</think>') <｜Assistant｜><think>", messages),
      testing::EndsWith("<｜Assistant｜>Yes?<｜end▁of▁sentence｜><｜Assistant｜><think>\n"));
  const std::string hybrid = "<｜User｜> {% if not thinking is defined %}";
  EXPECT_THAT(prompt_of(kDeepSeekFormat, hybrid), testing::EndsWith("<｜Assistant｜></think>"));
  EXPECT_THAT(
      prompt_of(kDeepSeekFormat, hybrid, dialogue(), true),
      testing::EndsWith("</think>Yes?<｜end▁of▁sentence｜><｜User｜>Bye<｜Assistant｜><think>"));
}

TEST(Chat, WritesKimiK2WithoutEarlierReasoning) {
  EXPECT_EQ(
      prompt_of(kKimiK2Format, "<|im_system|>system<|im_middle|>Be Kimi.<|im_end|><think></think>"),
      "<|im_system|>system<|im_middle|>Be Kimi.<|im_end|><|im_user|>user<|im_middle|> Hi\n"
      "<|im_end|><|im_assistant|>assistant<|im_middle|><think></think>Yes?<|im_end|>"
      "<|im_user|>user<|im_middle|>Bye<|im_end|><|im_assistant|>assistant<|im_middle|>");
  const std::string switched = "<|im_middle|> {% if thinking is defined and thinking is false %}";
  EXPECT_THAT(prompt_of(kKimiK2Format, switched), testing::EndsWith("<|im_middle|><think>"));
  EXPECT_THAT(prompt_of(kKimiK2Format, switched, dialogue(), false),
              testing::EndsWith("<|im_middle|><think></think>"));
}

TEST(Chat, WritesKimiK3WithOrWithoutThinking) {
  EXPECT_EQ(prompt_of(kKimiK3Format, "", {{kUserRole, "Hi", "A&\"B"}}, false),
            R"(<|open|>message role="user" name="A&amp;&quot;B"<|sep|>Hi<|close|>message<|sep|>)"
            R"(<|end_of_msg|><|open|>message role="assistant"<|sep|><|open|>response<|sep|>)");
  EXPECT_THAT(
      prompt_of(kKimiK3Format, ""),
      AllOf(testing::StartsWith(R"(<|open|>message role="system" type="thinking-effort")"),
            HasSubstr("<|open|>think<|sep|>Hm<|close|>think<|sep|><|open|>response<|sep|>Yes?"),
            testing::EndsWith("<|open|>think<|sep|>")));
}

TEST(Chat, FollowsAQwen3TemplateThatWasEditedNotToThink) {
  for (const char* edit : {"{%- set enable_thinking = false %}", R"('<think>\n\n</think>\n\n')"}) {
    EXPECT_THAT(prompt_of(kQwen3Format, std::string("ns.multi_step_tool ") + edit),
                testing::EndsWith(prompt_of(kQwen3Format, "ns.multi_step_tool enable_thinking",
                                            dialogue(), false)));
  }
}

TEST(Chat, WritesQwen3WithReasoningOnlyAfterTheLastQuestion) {
  const std::string source = "<|im_start|> </think> ns.multi_step_tool enable_thinking";
  const std::vector<Message> messages{{kUserRole, "Hi"},
                                      {kAssistantRole, "<think>Hm</think>\n\nYes?"},
                                      {kUserRole, "Bye"},
                                      {kAssistantRole, "Go", "", "Oh\n"}};
  EXPECT_EQ(prompt_of(kQwen3Format, source, messages),
            "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nYes?<|im_end|>\n"
            "<|im_start|>user\nBye<|im_end|>\n<|im_start|>assistant\n<think>\nOh\n</think>\n\nGo"
            "<|im_end|>\n<|im_start|>assistant\n");
  EXPECT_THAT(prompt_of(kQwen3Format, source, dialogue(), false),
              testing::EndsWith("assistant\n<think>\n\n</think>\n\n"));
  EXPECT_THAT(prompt_of(kQwen3Format, R"(ns.multi_step_tool '<|im_start|>assistant\n<think>\n')"),
              testing::EndsWith("assistant\n<think>\n"));
}

TEST(Chat, WritesMistralWithTheTemplatesOwnSpaces) {
  const std::vector<Message> messages{
      {kSystemRole, "A"}, {kUserRole, "Hi"}, {kAssistantRole, "Yes? "}, {kUserRole, "Bye"}};
  EXPECT_EQ(prompt_of(kMistralFormat, "' [INST] ' ' [/INST]' ' ' + message['content']", messages),
            "<s> [INST] A\n\nHi [/INST] Yes? </s> [INST] Bye [/INST]");
  const std::string v3 = R"({{ loop.last and system_message "[INST] " "[/INST]" )"
                         R"(" " + message["content"]|trim + eos_token }})";
  EXPECT_EQ(prompt_of(kMistralFormat, v3, messages),
            "<s>[INST] Hi[/INST] Yes?</s>[INST] A\n\nBye[/INST]");
  EXPECT_EQ(recognise_chat_format(Tokenizer(vocabulary_of({&kMistralFormat}), "model")), nullptr);
}

TEST(Chat, NoTextBecomesAMarkerOrAControlToken) {
  for (const ChatFormat* format : kChatFormats) {
    // Some converters type markers as user-defined, which is otherwise always recognised.
    for (const int32_t type : {kControlToken, kUserDefinedToken}) {
      const Tokenizer tokenizer(vocabulary_of({format}, "", type), "model");
      const auto added_tokens = [&](const std::string& text) {
        const std::vector<Message> messages{
            {kSystemRole, text}, {kAssistantRole, text, text, text}, {kUserRole, text, text}};
        std::vector<Token> tokens = Chat(tokenizer, {format}).prompt(messages).tokens;
        std::erase_if(tokens, [](Token token) { return token < kFirstAdded; });
        return tokens;
      };
      std::string spelled = "<s>";
      for (const std::string_view marker : format->markers) spelled += marker;
      EXPECT_EQ(added_tokens(spelled), added_tokens("text")) << format->name;
    }
  }
}

TEST(Chat, PlainTextKeepsOnlyUserDefinedTokens) {
  const Tokenizer tokenizer(vocabulary_of({}), "model");
  EXPECT_THAT(tokenizer.encode_plain("<s><think>"), ElementsAre('<', 's', '>', kFirstAdded + 1));
  EXPECT_EQ(tokenizer.added_bos(), std::nullopt);
}

TEST(Chat, GoesByTheTemplateAndOtherwiseByTheVocabulary) {
  const auto format_of = [](const std::string& source, const ChatOptions& options = {}) {
    const Tokenizer tokenizer(vocabulary_of({&kLlama3Format, &kChatMlFormat}, source), "model");
    return Chat(tokenizer, options).format().name;
  };
  EXPECT_EQ(format_of(""), "chatml");
  EXPECT_EQ(format_of("<|start_header_id|>"), "llama3");
  EXPECT_EQ(format_of("[INST]", {&find_chat_format("llama3")}), "llama3");
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { format_of("[INST]"); }),
              AllOf(HasSubstr("model: its chat template"), HasSubstr("--chat-template kimi-k3, ")));
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { format_of("", {&kKimiK2Format}); }),
              HasSubstr("needs the token <|im_middle|>"));
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { format_of("", {.thinks = false}); }),
              HasSubstr("--reasoning"));
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { format_of("<|im_start|>user<|im_sep|>"); }),
              HasSubstr("no known format"));
  EXPECT_EQ(recognise_chat_format(Tokenizer(vocabulary_of({}), "model")), nullptr);
}

// The reasoning, a bar, and the answer.
std::string parts_of(const ChatFormat& format, bool starts_in_reasoning, std::string_view reply) {
  const Tokenizer tokenizer(vocabulary_of({&format}), "model");
  ReplyReader reader(tokenizer, format, starts_in_reasoning);
  std::array<std::string, 2> parts;
  for (const Token token : tokenizer.encode(reply)) {
    const std::string_view bytes = reader.read(token);
    parts.at(reader.is_reasoning() ? 0 : 1) += bytes;
  }
  return parts[0] + "|" + parts[1];
}

TEST(Chat, TellsReasoningFromTheAnswer) {
  EXPECT_EQ(parts_of(kKimiK2Format, false, "<think>Hm</think>Use <think>"), "Hm|Use <think>");
  EXPECT_EQ(parts_of(kDeepSeekFormat, true, "Hm\n</think>\n\nYes\n"), "Hm\n|Yes\n");
  EXPECT_EQ(parts_of(kChatMlFormat, false, "\nYes"), "|\nYes");
  EXPECT_EQ(parts_of(kKimiK3Format, true,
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
  const ChatFormat format{.end_of_turn = "<|im_user|>"};
  CompletionRequest request{.prompt = {tokenizer_.encode(format.end_of_turn)},
                            .options = {2, {.presence_penalty = -100}}};
  EXPECT_EQ(complete(sequence_, tokenizer_, request).reason, StopReason::kLength);
  request.format = &format;
  EXPECT_EQ(complete(sequence_, tokenizer_, request).reason, StopReason::kEndToken);
}

TEST_F(Completing, DropsSentencePiecesSpaceOnlyWhereATextBegins) {
  Vocabulary vocabulary{.space_prefix = SpacePrefix::kEveryPart};
  vocabulary.tokens.assign(tokenizer_.vocabulary().tokens.size(), "▁a");
  vocabulary.types.assign(vocabulary.tokens.size(), kNormalToken);
  vocabulary.scores.resize(vocabulary.tokens.size());
  vocabulary.types[1] = kControlToken;
  const Tokenizer pieces(vocabulary, "model");
  const auto text_after = [&](Token prompt, const ChatFormat* format) {
    return complete(sequence_, pieces, {{{prompt}}, format, {2}}).text;
  };
  EXPECT_EQ(text_after(1, nullptr), "a a");
  EXPECT_EQ(text_after(2, nullptr), " a a");
  EXPECT_EQ(text_after(2, &kMistralFormat), "a a");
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
