#include "convert/stages/extract.h"

#include <utility>

#include "convert/stages/indexer.h"
#include "formats/io/path.h"
#include "quant/error.h"
#include "tools/kconv/commands.h"
#include "tools/kconv/replacement.h"
#include "tools/kconv/run_commands.h"
#include "tools/kconv/writing_command.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

IndexRange parse_range(std::string_view text) {
  const size_t dash = text.find('-');
  const IndexRange range{parse_count(text.substr(0, dash), INT32_MAX),
                         parse_count(text.substr(dash + 1), INT32_MAX)};
  if (range.first > range.last) fail_usage("\"{}\" is empty; put the lower number first", text);
  return range;
}

class Extract final : public WritingCommand {
 public:
  Extract()
      : WritingCommand({"extract",
                        "Write an expert store: a file for each routed expert, and a spine",
                        "extract Kimi-K3.1-Pro k31"}) {
    add_source("SRC", source_, false);
    add_path("OUT_DIR",
             "The folder for experts/, spine.gguf and any indexer; without it, only the --out "
             "parts are written",
             store_, false);
    add_path("--src", "The same as SRC", flagged_source_, false);
    add_paths("--out-experts", "Where the experts go; several folders take them in turn",
              options_.placement.out_folders);
    add_path("--out-meta", "A folder for the config, tokenizer and inventory, for \"kconv spine\"",
             meta_, false);
    add_path("--out-resident", "A folder for the other tensors' raw bytes, for \"kconv spine\"",
             resident_, false);
    add_path("--out-indexer", "The name, before .bin and .json, for Kimi K3.1's indexer", indexer_,
             false);
    add({"--layers", "A-B", "Only these layers' experts, both ends included; runs add up",
         [this](const std::string& text) { options_.layers = parse_range(text); }});
    add({"--expert-range", "A-B", "Only these experts of each layer",
         [this](const std::string& text) { options_.experts = parse_range(text); }});
    add_paths("--replace-in",
              "Replace each expert in place, in every one of these folders that has it",
              options_.placement.replaced_folders);
    add_flag("--check-homes", "With --replace-in, count the experts' homes and write no expert",
             checks_homes_);
    add_path("--done-file", "With --replace-in, a file in which to list the experts at the end",
             done_file_, false);
    add_text("--name", "TEXT", "The model's name in the spine", options_.name);
    add_flag("--compact", "Leave the hole off the spine, for a filesystem that has none",
             options_.is_compact);
    add_threads("--workers", job().threads);
    add_variant_option();
    add_consume_option();
    add_job_options();
  }

  int run() override {
    check_arguments();
    if (!store_.empty()) set_output(store_);
    const std::unique_ptr<Checkpoint> checkpoint = open_checkpoint(source_);
    Postscript postscript;
    const std::vector<Plan> plans = plan(StoreSource(*checkpoint), postscript);
    const bool lists_done = !done_file_.empty() && !checks_homes_;
    if (lists_done) check_done_file(done_file_, plans.back());
    const std::vector<JobReport> reports = execute(plans);
    if (lists_done && !job().is_dry_run) write_done_file(done_file_, reports.back().manifest);
    if (!store_.empty() && !checks_homes_ && !job().part) add_next_step(plans.back(), postscript);
    report(plans, reports, postscript);
    return 0;
  }

 private:
  bool replaces() const { return !options_.placement.replaced_folders.empty(); }
  bool has_expert_folders() const { return replaces() || !options_.placement.out_folders.empty(); }

  void check_arguments() {
    if (!flagged_source_.empty()) {
      if (!store_.empty()) fail_usage("--src: cannot be used with SRC; give one of them");
      store_ = std::exchange(source_, flagged_source_);
    }
    if (source_.empty()) fail_usage("SRC is required; see \"kconv extract --help\"");
    if (store_.empty() && !has_expert_folders() && meta_.empty() && resident_.empty() &&
        indexer_.empty()) {
      fail_usage(
          "OUT_DIR is required, or a flag such as --out-experts; see \"kconv extract --help\"");
    }
    if ((checks_homes_ || !done_file_.empty()) && !replaces()) {
      fail_usage("{}: goes with --replace-in; name the folders there",
                 checks_homes_ ? "--check-homes" : "--done-file");
    }
    if (store_.empty() && (options_.is_compact || !options_.name.empty())) {
      fail_usage("{}: is for the spine; give OUT_DIR, or use \"kconv spine\"",
                 options_.is_compact ? "--compact" : "--name");
    }
    if (!store_.empty() && !indexer_.empty()) {
      fail_usage("--out-indexer: is not needed, since OUT_DIR gets the indexer; leave it out");
    }
    if (consumes() && (store_.empty() || !meta_.empty() || !resident_.empty())) {
      fail_usage(
          "--consume-source: is for a whole store; give OUT_DIR, without --out-meta and "
          "--out-resident");
    }
    for (std::string* folder : {&store_, &meta_, &resident_}) {
      if (!folder->empty()) *folder = output_folder(*folder);
    }
    options_.placement.force = job().force;
    options_.manifest = job().manifest;
  }

  std::vector<Plan> plan(const StoreSource& source, Postscript& postscript) const {
    if (checks_homes_) add_home_counts(source.geometry(), options_, postscript);
    return plan_extraction(system_files(), source,
                           {.store = store_,
                            .meta = meta_,
                            .resident = resident_,
                            .indexer = indexer_.empty() ? "" : output_file(indexer_),
                            .has_experts = !checks_homes_},
                           options_);
  }

  void add_next_step(const Plan& plan, Postscript& postscript) const {
    RunnableStore store{plan.real_path(kSpineName)};
    const bool is_written = job().is_dry_run ? plan.files.front().is_selected
                                             : system_files().status(store.spine).has_value();
    if (!is_written) {
      postscript.notes.emplace_back("the spine comes with the run that completes the experts");
    }
    if (!is_written || job().is_dry_run) return;
    for (const Home& home : plan.homes) store.homes.push_back(plan.real_path(home.name));
    const std::string indexer = plan.real_path(fmt::format("{}.bin", kIndexerPrefix));
    if (system_files().status(indexer)) store.indexer = indexer;
    add_run_commands(store, postscript);
  }

  std::string source_;
  std::string flagged_source_;
  std::string store_;
  std::string meta_;
  std::string resident_;
  std::string indexer_;
  std::string done_file_;
  bool checks_homes_ = false;
  ExtractOptions options_;
};

}  // namespace

std::unique_ptr<Command> extract_command() { return std::make_unique<Extract>(); }

}  // namespace kconv
