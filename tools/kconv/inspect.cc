#include <fmt/format.h>

#include "formats/model_location.h"
#include "tools/kconv/commands.h"
#include "tools/kconv/listing.h"
#include "tools/terminal/output.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

class Inspect final : public Command {
 public:
  Inspect()
      : Command(
            {"inspect", "Show what a checkpoint or GGUF is made of", "inspect Kimi-K2-Thinking"}) {
    add_path("MODEL", "A checkpoint, a cached repository's id, or a GGUF", model_);
    add_variant(variant_);
    add_flag("--tensors", "List every tensor", lists_tensors_);
    add_flag("--json", "Print one JSON document", is_json_);
  }

  int run() override {
    const ModelSummary summary =
        summarize_model(system_files(), with_variant(system_files(), model_, variant_));
    print_notes(summary.notes);
    is_json_ ? print_json(summary) : print_text(summary);
    return 0;
  }

 private:
  void print_text(const ModelSummary& summary) const {
    uint64_t file_bytes = 0;
    for (const FileSummary& file : summary.files) file_bytes += file.size_bytes;
    std::vector<std::vector<std::string>> facts{
        {"architecture", summary.architecture.empty() ? "unknown" : summary.architecture},
        {"parameters", format_count(summary.totals.all().weights)},
        {"format", fmt::format("{}, {} in {}", summary.format, format_size(file_bytes),
                               format_plural(summary.files.size(), "shard"))}};
    if (summary.layers != 0) facts.push_back({"layers", format_count(summary.layers)});
    if (summary.experts_per_layer != 0) {
      facts.push_back(
          {"experts", fmt::format("{} a layer, {} used for a token, {} parameters in all",
                                  summary.experts_per_layer, summary.experts_per_token,
                                  format_count(summary.expert_weights))});
    }
    print_result(format_table("<<", facts) + '\n' + format_types(summary.totals));
    if (lists_tensors_) print_result('\n' + format_tensors(summary.tensors));
  }

  void print_json(const ModelSummary& summary) const {
    JsonWriter document = begin_document("inspect");
    document.member("format", summary.format).member("architecture", summary.architecture);
    document.member("layers", summary.layers);
    document.key("experts").begin_object().member("per_layer", summary.experts_per_layer);
    document.member("per_token", summary.experts_per_token)
        .member("parameters", summary.expert_weights)
        .end();
    add_types(document, summary.totals);
    add_files(document, summary.files);
    if (lists_tensors_) add_tensors(document, summary.tensors);
    print_document(document.member("notes", summary.notes));
  }

  std::string model_;
  std::string variant_;
  bool lists_tensors_ = false;
  bool is_json_ = false;
};

}  // namespace

std::unique_ptr<Command> inspect_command() { return std::make_unique<Inspect>(); }

}  // namespace kconv
