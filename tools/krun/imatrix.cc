#include "formats/io/path.h"
#include "formats/resumable_draft.h"
#include "quant/error.h"
#include "runtime/eval/calibration.h"
#include "tools/krun/commands.h"
#include "tools/krun/output_file.h"
#include "tools/krun/text_command.h"
#include "tools/terminal/output.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

// How well the text reached one layer's experts.
struct Coverage {
  std::string block;
  std::vector<uint64_t> tokens;
  size_t reached;
  uint64_t fewest, median;
};

// Gate, up and down see the same tokens.
std::vector<Coverage> coverage_of(const Calibration& calibration) {
  std::vector<Coverage> layers;
  for (const CalibrationEntry& entry : calibration.entries) {
    if (!entry.are_experts || !entry.name.ends_with("down_exps.weight")) continue;
    std::vector<uint64_t> sorted = entry.tokens;
    std::ranges::sort(sorted);
    layers.push_back({entry.name.substr(0, entry.name.find(".ffn")), entry.tokens,
                      sorted.size() - std::ranges::count(sorted, 0), sorted.front(),
                      sorted[sorted.size() / 2]});
  }
  return layers;
}

class MakeImatrix final : public TextCommand {
 public:
  MakeImatrix()
      : TextCommand({"imatrix", "Make an importance matrix, for kconv quantize or llama-quantize",
                     "imatrix -m Kimi-K2-Thinking -f calibration.txt -o imatrix.gguf"},
                    "The text, which should be like what the model will be used for") {
    add_path("-o,--output", "The GGUF to write", output_.path);
    add_flag("--process-output", "Make an entry for the output layer too", output_.has_head);
    add_flag("--covariance",
             "Also gather what kconv needs to compensate rounding errors and to rank tensors",
             output_.has_covariances);
    add({"--probe-chunks", "N",
         "Chunks on which to measure how much each tensor's error matters (default: 0, or with "
         "--covariance 1 to 16)",
         [this](const std::string& text) { probed_chunks_ = parse_count(text, INT32_MAX); }});
  }

  int run() override {
    if (!has_text()) fail_usage("a text is required; give it with --file or --prompt");
    open_text();
    const std::unique_ptr<Backend> backend = open_streaming_backend();
    const LoadedModel loaded = open_model();
    remove_stale_progress(system_files(), output_.path);
    const std::unique_ptr<OutputLock> lock =
        prepare_output(output_.path, is_forced(), std::array{&loaded}, text_path());
    const Chunks chunks = cut_text(loaded, Tokenizer(loaded.vocabulary(), loaded.origin()));
    output_.dataset = file_name(text_name());
    if (output_.has_covariances || probed_chunks_) output_.probed_chunks = probed_chunks_;
    output_.has_head = output_.has_head || output_.has_covariances || output_.probed_chunks != 0;
    output_.threads = backend_options().threads;
    output_.on_note = [](const std::string& note) { print_notes({note}); };
    const Engine engine(loaded, *backend);
    const Calibration calibration =
        supervised(std::array{&loaded}, [&](const EvaluationOptions& options) {
          return calibrate(engine, chunks, options, system_files(), output_);
        });

    const std::vector<Coverage> layers = coverage_of(calibration);
    size_t unreached = 0;
    for (const Coverage& layer : layers) unreached += layer.tokens.size() - layer.reached;
    if (is_json()) {
      JsonWriter document = begin_document("imatrix");
      add_chunks(document.member("output", output_.path), chunks, calibration.batches);
      document.member("entries", calibration.entries.size()).member("unreached_experts", unreached);
      document.member("covariances", calibration.covariances).member("probes", calibration.probes);
      document.member("probed_tokens", calibration.probed_tokens)
          .member("resumed", calibration.is_resumed);
      add_coverage(document, layers);
      add_statistics(document, loaded);
      print_document(document);
    } else {
      print_result(format_coverage(layers) +
                   fmt::format("{}: {} entries from {}\n", printable(output_.path),
                               format_count(calibration.entries.size()),
                               describe(chunks, calibration.batches)) +
                   format_extras(calibration));
    }
    if (unreached != 0) {
      print_notes({fmt::format("no token reached {}; use a longer or more varied text",
                               format_plural(unreached, "expert"))});
    }
    print_statistics(loaded);
    return 0;
  }

 private:
  static void add_coverage(JsonWriter& document, const std::vector<Coverage>& layers) {
    document.key("coverage").begin_array();
    for (const Coverage& layer : layers) {
      document.begin_object()
          .member("layer", layer.block)
          .member("reached", layer.reached)
          .member("tokens", layer.tokens)
          .end();
    }
    document.end();
  }

  static std::string format_coverage(const std::vector<Coverage>& layers) {
    if (layers.empty()) return "";
    std::vector<std::vector<std::string>> rows{
        {"layer", "experts reached", "fewest tokens", "median"}};
    for (const Coverage& layer : layers) {
      rows.push_back({layer.block, fmt::format("{} of {}", layer.reached, layer.tokens.size()),
                      format_count(layer.fewest), format_count(layer.median)});
    }
    return format_table("<>>>", rows);
  }

  static std::string format_extras(const Calibration& calibration) {
    std::string text;
    if (calibration.covariances != 0) {
      text = fmt::format("with the covariances of {}\n",
                         format_plural(calibration.covariances, "input"));
    }
    if (calibration.probes == 0) return text;
    return text + fmt::format("with {} sensitivities, each from {} tokens\n",
                              format_count(calibration.probes),
                              format_count(calibration.probed_tokens));
  }

  CalibrationOutput output_;
  std::optional<size_t> probed_chunks_;
};

}  // namespace

std::unique_ptr<Command> imatrix_command() { return std::make_unique<MakeImatrix>(); }

}  // namespace kconv
