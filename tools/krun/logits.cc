#include "formats/safetensors.h"
#include "quant/error.h"
#include "runtime/checksum_watch.h"
#include "runtime/sequence.h"
#include "tools/krun/commands.h"
#include "tools/krun/model_command.h"
#include "tools/krun/output_file.h"
#include "tools/terminal/output.h"
#include "tools/terminal/progress.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

std::vector<Token> parse_tokens(std::string_view text) {
  constexpr std::string_view kSeparators = ", \n[]";
  std::vector<Token> tokens;
  for (size_t at = text.find_first_not_of(kSeparators); at != std::string_view::npos;) {
    const size_t end = text.find_first_of(kSeparators, at);
    tokens.push_back(static_cast<Token>(parse_count(text.substr(at, end - at), INT32_MAX)));
    at = text.find_first_not_of(kSeparators, end);
  }
  if (tokens.empty()) fail_usage("has no ids; give them as in 1,2,3");
  return tokens;
}

class Logits final : public ModelCommand {
 public:
  Logits()
      : ModelCommand({"logits", "Save the F32 logits that follow each token",
                      "logits -m k2.gguf --tokens 1,2,3 -o logits.safetensors"}) {
    add({"--tokens", "IDS", "Token ids, between commas",
         [this](const std::string& text) { tokens_ = parse_tokens(text); }, true});
    add_path("-o,--output", "The safetensors file to write, with the tensor \"logits\"", output_);
    add_flag("--force", "Replace the output even if it is another result; never a model", force_);
    add_device_options();
  }

  int run() override {
    const std::unique_ptr<Backend> backend = open_backend();
    const LoadedModel loaded = open_model();
    // Earlier logits are cheap to make again, so only they are replaced without --force.
    const std::unique_ptr<OutputLock> lock =
        prepare_output(output_, force_ || holds_only_logits(output_), std::array{&loaded});
    const ChecksumWatch watch(system_files(), std::array{&loaded});
    for (const std::string& warning : watch.warnings()) print_diagnostic("warning: " + warning);
    Sequence sequence(loaded, *backend, tokens_.size());
    std::vector<float> logits = sequence.feed(tokens_, Sequence::Logits::kAll);
    watch.wait(ProgressDisplay().supervision());

    const Shape shape{tokens_.size(), sequence.vocabulary_size()};
    SafetensorsHeader header;
    header.add("logits", *find_dtype("F32"), shape);
    const std::string start = header.finish();
    write_whole(system_files(), output_,
                std::array<Bytes, 2>{bytes_of(start), writable_bytes(std::span(logits))});
    if (is_json()) {
      JsonWriter document = begin_document("logits", 1);
      add_statistics(document, loaded);
      print_document(document.member("output", output_).member("shape", shape));
    }
    print_statistics(loaded);
    return 0;
  }

 private:
  std::vector<Token> tokens_;
  std::string output_;
  bool force_ = false;
};

}  // namespace

std::unique_ptr<Command> logits_command() { return std::make_unique<Logits>(); }

}  // namespace kconv
