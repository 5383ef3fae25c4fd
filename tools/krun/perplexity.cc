#include <fmt/format.h>

#include "runtime/eval/saved_base.h"
#include "tools/krun/commands.h"
#include "tools/krun/comparison_report.h"
#include "tools/krun/output_file.h"
#include "tools/krun/text_command.h"
#include "tools/terminal/output.h"

namespace kconv {
namespace {

class MeasurePerplexity final : public TextCommand {
 public:
  MeasurePerplexity()
      : TextCommand({"perplexity", "Measure perplexity on a text, as llama-perplexity does",
                     "perplexity -m k2.gguf -f wiki.test.raw --chunks 40"},
                    "The text (default: a short one that is bundled)") {
    add_path("--save-base", "Also save the predictions, for \"krun compare --base\"", saved_,
             false);
  }

  int run() override {
    open_text();
    const std::unique_ptr<Backend> backend = open_streaming_backend();
    const LoadedModel loaded = open_model();
    const Tokenizer tokenizer(loaded.vocabulary(), loaded.origin());
    const Chunks chunks = cut_text(loaded, tokenizer);
    std::unique_ptr<OutputLock> lock;
    std::unique_ptr<Predictions> model = predict_with(loaded, *backend, chunks);
    if (!saved_.empty()) {
      lock = prepare_output(saved_, is_forced(), std::array{&loaded}, text_path());
      model = saving(std::move(model), system_files(), saved_, chunks, loaded, tokenizer, *backend);
    }
    const auto [loss, batches] =
        supervised(std::array{&loaded}, [&](const EvaluationOptions& options) {
          return measure_perplexity(*model, chunks, options, !saved_.empty());
        });

    if (is_json()) {
      JsonWriter document = begin_document("perplexity", 1);
      add_chunks(document, chunks, batches);
      document.member("scored_tokens", loss.count())
          .member("perplexity", loss.exponential())
          .member("perplexity_error", loss.exponential_error());
      add_statistics(document, loaded);
      print_document(document);
    } else {
      print_result(fmt::format("perplexity {} on {}: {}\n", format_perplexity(loss),
                               printable(text_name()), describe(chunks, batches)));
    }
    print_statistics(loaded);
    return 0;
  }

 private:
  std::string saved_;
};

}  // namespace

std::unique_ptr<Command> perplexity_command() { return std::make_unique<MeasurePerplexity>(); }

}  // namespace kconv
