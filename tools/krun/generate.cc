#include <array>
#include <random>

#include "quant/error.h"
#include "runtime/completion.h"
#include "tools/krun/chat_console.h"
#include "tools/krun/checksum_guard.h"
#include "tools/krun/commands.h"
#include "tools/krun/generation_arguments.h"
#include "tools/krun/model_command.h"
#include "tools/terminal/output.h"
#include "tools/terminal/text_file.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

constexpr size_t kUnlimited = INT32_MAX;

class Generate final : public ModelCommand {
 public:
  Generate() : ModelCommand({"", "", "-m k2.gguf -p \"The capital of France is\" -n 32"}) {
    add({"-p,--prompt", "TEXT", "The text; without --chat, special tokens in it are recognised",
         [this](const std::string& text) { prompt_ = text; }});
    add_path("-f,--file", "A file with the text, less a final line break", file_, false);
    add({"-n,--predict,--n-predict", "N",
         "The most tokens to generate; -1 for no limit (default: 128, and no limit in a chat)",
         [this](const std::string& text) {
           max_tokens_ = text == "-1" ? kUnlimited : parse_count(text, kUnlimited);
         }});
    add({"-c,--ctx-size", "N", "Room for tokens (default: the prompt and -n, or else 4096 more)",
         [this](const std::string& text) { context_ = parse_count(text, kUnlimited); }});
    add_flag("--chat", "Reply to the text or, if there is none, to each line of input", is_chat_);
    add({"--system,--system-prompt", "TEXT", "A chat's system prompt (default: the model's own)",
         [this](const std::string& text) {
           messages_ = {{kSystemRole, decode_text(text, "its text")}};
         }});
    add_all(chat_arguments(chat_options_));
    add_all(sampling_arguments(request_.options.sampling, seed_));
    add_flag("--no-checksums", "Do not check the weights against their download or manifest",
             skips_checksums_);
    add_speed_options();
    add_device_options();
  }

  int run() override {
    const std::optional<std::string> text = read_prompt();
    check_chat_options(text.has_value());
    request_.options.max_tokens = max_tokens_.value_or(is_chat_ ? kUnlimited : 128);
    request_.options.sampling.seed = seed_.value_or(std::random_device()());
    const std::unique_ptr<Backend> backend = open_backend();
    const LoadedModel loaded = open_model();
    std::optional<ChecksumGuard> guard;
    if (!skips_checksums_) guard.emplace(loaded);
    const Tokenizer tokenizer(loaded.vocabulary(), loaded.origin());
    Completion completion;
    if (is_chat_ && !text) {
      converse(loaded, *backend, tokenizer);
    } else {
      completion = answer(loaded, *backend, tokenizer, text.value_or(""));
    }
    if (guard) guard->finish();
    if (is_json()) print_json(loaded, completion);
    print_statistics(loaded);
    return 0;
  }

 private:
  std::optional<std::string> read_prompt() const {
    if (file_.empty()) return prompt_ ? std::optional(decode_text(*prompt_, "--prompt")) : prompt_;
    if (prompt_) fail_usage("--file: cannot be used with --prompt; give one of them");
    // As in llama.cpp. Editors add one, and it changes the continuation.
    std::string text = read_text_file(file_);
    if (text.ends_with('\n')) text.pop_back();
    return text;
  }

  void check_chat_options(bool has_text) const {
    for (const auto& [name, is_given] : {std::pair{"--system-prompt", !messages_.empty()},
                                         {"--chat-template", chat_options_.format != nullptr},
                                         {"--reasoning", chat_options_.thinks.has_value()}}) {
      if (is_given && !is_chat_) fail_usage("{}: is only for a chat; add --chat", name);
    }
    if (is_chat_ && is_json() && !has_text) {
      fail_usage("--json: is for a single reply; give a message with --prompt or --file");
    }
  }

  void add_user_turn(const Chat& chat, const Tokenizer& tokenizer, const std::string& text) {
    messages_.push_back({kUserRole, text});
    request_.prompt = chat.prompt(messages_, tokenizer.origin());
    chat_name_ = chat.name();
  }

  Completion answer(const LoadedModel& loaded, Backend& backend, const Tokenizer& tokenizer,
                    const std::string& text) {
    if (is_chat_) {
      add_user_turn(Chat(tokenizer, chat_options_), tokenizer, text);
    } else {
      request_.prompt = {tokenizer.encode_prompt(text)};
    }
    const size_t most = request_.options.max_tokens;
    const size_t needed =
        request_.prompt.tokens.size() + (most == kUnlimited ? kDefaultContext : most);
    Sequence sequence(loaded, backend, context_ != 0 ? context_ : needed);
    return reply(loaded, sequence, tokenizer, is_chat_ ? "" : text);
  }

  void converse(const LoadedModel& loaded, Backend& backend, const Tokenizer& tokenizer) {
    const Chat chat(tokenizer, chat_options_);
    Sequence sequence(loaded, backend, context_ != 0 ? context_ : kDefaultContext);
    while (const std::optional<std::string> turn = read_turn()) {
      add_user_turn(chat, tokenizer, *turn);
      const Completion completion = reply(loaded, sequence, tokenizer, "");
      messages_.push_back({kAssistantRole, completion.text, "", completion.reasoning});
      // Or every reply would be drawn with the same numbers.
      ++request_.options.sampling.seed;
    }
  }

  // `echo` is printed only along with the first text, so that a failure prints nothing.
  Completion reply(const LoadedModel& loaded, Sequence& sequence, const Tokenizer& tokenizer,
                   std::string_view echo) const {
    if (const size_t size = request_.prompt.tokens.size();
        size > sequence.context() && size <= trained_context(loaded.model())) {
      fail_usage("--ctx-size: {} has no room for the prompt's {} tokens; raise it",
                 sequence.context(), size);
    }
    ReplyPrinter printer;
    const TextSink print = [&](std::string_view text, bool is_reasoning) {
      print_generated(std::exchange(echo, {}));
      printer.print(text, is_reasoning);
    };
    Completion completion = complete(sequence, tokenizer, request_, is_json() ? TextSink() : print);
    if (!is_json()) {
      print_generated(echo);
      printer.finish();
    }
    if (completion.reason == StopReason::kContext) {
      print_notes({"stopped because the context is full"});
    }
    return completion;
  }

  void print_json(const LoadedModel& loaded, const Completion& completion) const {
    constexpr std::array<std::string_view, 3> kReasons{"end_token", "length", "context"};
    const auto ids = [](std::span<const Token> tokens) {
      return std::vector<uint64_t>(tokens.begin(), tokens.end());
    };
    JsonWriter document = begin_document("generate", 1);
    document.member("prompt_ids", ids(request_.prompt.tokens))
        .member("ids", ids(completion.tokens));
    if (is_chat_) {
      document.member("chat_template", chat_name_).member("reasoning", completion.reasoning);
    }
    document.member("text", completion.text).member("seed", request_.options.sampling.seed);
    add_statistics(document, loaded);
    print_document(document.member("stop", kReasons.at(static_cast<size_t>(completion.reason))));
  }

  std::optional<std::string> prompt_;
  std::string file_;
  std::optional<size_t> max_tokens_;
  std::optional<uint64_t> seed_;
  size_t context_ = 0;
  bool is_chat_ = false;
  bool skips_checksums_ = false;
  ChatOptions chat_options_;
  std::string_view chat_name_;
  std::vector<Message> messages_;
  CompletionRequest request_;
};

}  // namespace

std::unique_ptr<Command> generate_command() { return std::make_unique<Generate>(); }

}  // namespace kconv
