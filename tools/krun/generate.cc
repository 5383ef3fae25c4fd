#include <array>
#include <random>

#include "quant/error.h"
#include "runtime/generation.h"
#include "tools/krun/commands.h"
#include "tools/krun/model_command.h"
#include "tools/terminal/output.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

class Generate final : public ModelCommand {
 public:
  Generate() : ModelCommand({"", "", "-m k2.gguf -p \"The capital of France is\" -n 32"}) {
    options_.seed = std::random_device()();
    add_text_options();
    add({"-n,--n-predict", "N", "The most tokens to generate; -1 for no limit (default: 128)",
         [this](const std::string& text) {
           options_.max_tokens = text == "-1" ? kUnlimited : parse_count(text, kUnlimited);
         }});
    add({"--temp", "T", "The sampling temperature (default: 0, always the likeliest token)",
         [this](const std::string& text) {
           options_.temperature = static_cast<float>(std::min(parse_real(text), 1e9));
         }});
    add({"--seed", "S", "The seed for sampling (default: random)", [this](const std::string& text) {
           if (text != "-1") options_.seed = parse_count(text);
         }});
    add({"-c,--ctx-size", "N", "Room for tokens (default: the prompt and what is generated)",
         [this](const std::string& text) { context_ = parse_count(text, kUnlimited); }});
    add_device_options();
  }

  int run() override {
    const std::string text = read_text().value_or("");
    const std::unique_ptr<Backend> backend = open_backend();
    const LoadedModel loaded = open_model();
    const Tokenizer tokenizer(loaded.vocabulary(), loaded.model().metadata.origin());
    const std::vector<Token> prompt = tokenizer.encode_prompt(text);
    if (context_ != 0 && context_ < prompt.size()) {
      fail_usage("--ctx-size: {} has no room for the prompt's {} tokens; raise it", context_,
                 prompt.size());
    }
    const size_t expected =
        options_.max_tokens == kUnlimited ? kRoomWithoutLimit : options_.max_tokens;
    Sequence sequence(loaded, *backend, context_ != 0 ? context_ : prompt.size() + expected);

    std::vector<uint64_t> ids;
    std::string continuation;
    const StopReason reason = generate(sequence, tokenizer, prompt, options_, [&](Token token) {
      if (!is_json() && ids.empty()) print_result(text);
      if (!is_json()) print_result(tokenizer.bytes_of(token));
      ids.push_back(token);
      continuation += tokenizer.bytes_of(token);
    });
    if (is_json()) {
      constexpr std::array<std::string_view, 3> kReasons{"end_token", "length", "context"};
      JsonWriter document = begin_document("generate", 1);
      document.member("prompt_ids", std::vector<uint64_t>(prompt.begin(), prompt.end()));
      document.member("ids", ids).member("text", continuation).member("seed", options_.seed);
      add_statistics(document, loaded);
      print_document(document.member("stop", kReasons.at(static_cast<size_t>(reason))));
    } else {
      print_result((ids.empty() ? text : "") + '\n');
    }
    if (reason == StopReason::kContext) print_notes({"stopped because the context is full"});
    print_statistics(loaded);
    return 0;
  }

 private:
  static constexpr size_t kUnlimited = INT32_MAX;
  static constexpr size_t kRoomWithoutLimit = 4096;

  GenerationOptions options_;
  size_t context_ = 0;
};

}  // namespace

std::unique_ptr<Command> generate_command() { return std::make_unique<Generate>(); }

}  // namespace kconv
