#include <chrono>
#include <random>

#include "quant/error.h"
#include "runtime/sequence.h"
#include "tools/krun/commands.h"
#include "tools/krun/model_command.h"
#include "tools/terminal/output.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

struct Speed {
  double tokens_per_s = 0;
  double bytes_per_s = 0;  // of the weights that were multiplied
};

class Bench final : public ModelCommand {
 public:
  Bench()
      : ModelCommand({"bench", "Measure the speed of prompts and of decoding",
                      "bench -m k2.gguf --prompt-tokens 512 -n 64"}) {
    add_count("-p,--prompt-tokens", "The length of the prompt; 0 to leave it out (default: 512)",
              prompt_tokens_);
    add_count("-n,--n-gen", "Tokens to decode one by one; 0 to leave it out (default: 64)",
              decode_tokens_);
    add_count("-r,--repetitions", "Runs of each, of which the median is reported (default: 3)",
              repetitions_);
    add_speed_options();
    add_device_options();
  }

  int run() override {
    if (repetitions_ == 0) fail_usage("--repetitions: is 0; give 1 or more");
    const std::unique_ptr<Backend> backend = open_backend();
    const LoadedModel loaded = open_model();
    const size_t longest = std::max(prompt_tokens_, decode_tokens_);
    Sequence sequence(loaded, *backend, longest);
    if (sequence.context() < longest) {
      fail_usage("{}: has a context of {} tokens; lower --prompt-tokens or -n", loaded.origin(),
                 sequence.context());
    }
    const Speed prompt = measure(sequence, *backend, prompt_tokens_, prompt_tokens_);
    const Speed decode = measure(sequence, *backend, decode_tokens_, 1);

    if (is_json()) {
      JsonWriter document = begin_document("bench", 1);
      document.member("device", backend->name())
          .member("prompt_tokens", prompt_tokens_)
          .member("prompt_tokens_per_s", prompt.tokens_per_s);
      document.member("decode_tokens", decode_tokens_)
          .member("decode_tokens_per_s", decode.tokens_per_s);
      document.member("decode_bytes_per_s", decode.bytes_per_s);
      add_statistics(document, loaded);
      print_document(document);
    } else {
      print_result(format_table(
          "<>>>",
          {{"", "tokens", "tokens/s", "GB/s"},
           {"prompt", format_count(prompt_tokens_), fmt::format("{:.2f}", prompt.tokens_per_s), ""},
           {"decode", format_count(decode_tokens_), fmt::format("{:.2f}", decode.tokens_per_s),
            fmt::format("{:.2f}", decode.bytes_per_s / 1e9)}}));
    }
    print_statistics(loaded);
    return 0;
  }

 private:
  // As llama-bench does: random tokens into an empty cache, after one step to warm up.
  Speed measure(Sequence& sequence, Backend& backend, size_t count, size_t step) const {
    if (count == 0) return {};
    std::minstd_rand random;
    std::vector<Speed> speeds;
    for (size_t round = 0; round <= repetitions_; ++round) {
      std::vector<Token> tokens(round == 0 ? step : count);
      for (Token& token : tokens) token = random() % sequence.vocabulary_size();
      sequence.reset();
      const uint64_t bytes_before = backend.usage().multiplied_bytes;
      const auto start = std::chrono::steady_clock::now();
      for (size_t first = 0; first < tokens.size(); first += step) {
        sequence.feed(std::span(tokens).subspan(first, step));
      }
      const double seconds =
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      const uint64_t bytes = backend.usage().multiplied_bytes - bytes_before;
      if (round != 0) {
        speeds.push_back(
            {static_cast<double>(count) / seconds, static_cast<double>(bytes) / seconds});
      }
    }
    std::ranges::sort(speeds, {}, &Speed::tokens_per_s);
    return speeds[(speeds.size() - 1) / 2];
  }

  size_t prompt_tokens_ = 512;
  size_t decode_tokens_ = 64;
  size_t repetitions_ = 3;
};

}  // namespace

std::unique_ptr<Command> bench_command() { return std::make_unique<Bench>(); }

}  // namespace kconv
