#include "convert/stages/spine.h"

#include "convert/stages/indexer.h"
#include "formats/digests.h"
#include "formats/indexer_location.h"
#include "formats/io/path.h"
#include "formats/journal.h"
#include "formats/store_location.h"
#include "quant/error.h"
#include "tools/kconv/commands.h"
#include "tools/kconv/run_commands.h"
#include "tools/kconv/writing_command.h"
#include "tools/terminal/progress.h"
#include "tools/terminal/units.h"
#include "verify/verify.h"

namespace kconv {
namespace {

// The header needs no weights, so a dry run can be compared with a published hash.
void add_header_hash(const Plan& plan, Postscript& postscript) {
  const Tensor& header = *plan.sections.front().tensor;
  std::vector<uint8_t> bytes(header.columns());
  const MappedSource source;
  ReadContext context{source};
  header.read(header.whole(), kRawBytes, context, bytes);
  postscript.members.emplace_back(
      [size = bytes.size(), hash = sha256_hex(bytes)](JsonWriter& document) {
        document.member("header_bytes", size).member("header_sha256", hash);
      });
}

// The spine's checksums would vouch for whatever it is made from.
void check_as_written(FileSystem& files, const std::string& folder, bool is_dry_run) {
  const std::string manifest = own_manifest_path(files, folder);
  if (is_unfinished(files, manifest)) {
    fail_input("{}: is unfinished, as {} shows; run the command that began it again", folder,
               journal_path_for(manifest));
  }
  const std::optional<FoundManifest> found = read_manifest_of(files, folder);
  if (!found || found->head.stage != "extract --out-resident" || is_dry_run) return;
  ProgressDisplay display;
  for (const Problem& problem :
       verify_artifact(files, folder, {.checksums = true, .supervision = display.supervision()})
           .problems) {
    if (problem.kind == ProblemKind::kBadChecksum) {
      fail_input("{}; delete it and extract it again", problem.message);
    }
  }
}

void check_same_config(FileSystem& files, const std::string& meta, const std::string& resident) {
  const std::optional<FoundManifest> one = read_manifest_of(files, meta);
  const std::optional<FoundManifest> other = read_manifest_of(files, resident);
  if (!one || !other || one->head.origin.config == other->head.origin.config) return;
  fail_input(
      "{}: is of a checkpoint with another config than {}; extract both from the same one, or if "
      "that is on purpose delete {}",
      meta, resident, own_manifest_path(files, meta));
}

class SpineCommand final : public WritingCommand {
 public:
  SpineCommand()
      : WritingCommand({"spine", "Write the spine for a folder of experts",
                        "spine --meta meta --src resident/tensors --out k3-spine.gguf "
                        "--primary-experts experts"}) {
    add_path("--src", "The resident tensors' folder, or a checkpoint", source_);
    add_path("--meta", "The folder that \"extract --out-meta\" wrote; not needed with a checkpoint",
             meta_, false);
    add_path("--out", "The GGUF to write", output_);
    add_path("--primary-experts", "The experts' folder, recorded as it is typed",
             options_.primary_folder);
    add_text("--dir-b-experts", "PATH", "A second folder of experts", options_.second_folder);
    add_text("--name", "TEXT", "The model's name (default: Kimi K3, or another model's model_type)",
             options_.name);
    add_flag("--compact", "Leave off the hole, and write its size to OUT.sparse.json",
             options_.is_compact);
    add({"--layers", "N", "Keep only the tensors of the layers below N",
         [this](const std::string& text) { options_.layers = parse_count(text, INT32_MAX); }});
    add_flag("--skip-embed", "Leave out the embedding and the head", options_.skips_embedding);
    add_job_options();
  }

  int run() override {
    const std::unique_ptr<Checkpoint> checkpoint = open_source();
    Postscript postscript;
    RunnableStore store{output_file(output_)};
    if (holds_experts(system_files(), parent_path(store.spine))) {
      fail_usage("{}: is in a folder that may hold only experts; choose another place", output_);
    }
    const std::string manifest =
        job().manifest.empty() ? manifest_path_for(store.spine) : job().manifest;
    if (system_files().status(store.spine) || is_unfinished(system_files(), manifest)) {
      keep_earlier_types(system_files(), manifest, job().force, options_);
    }
    const std::vector<Plan> plans = plan(StoreSource(*checkpoint), store);
    const std::vector<JobReport> reports = execute(plans);
    add_header_hash(plans.back(), postscript);
    if (!job().is_dry_run && !job().part && is_whole()) add_run_commands(store, postscript);
    report(plans, reports, postscript);
    return 0;
  }

 private:
  bool is_whole() const { return !options_.layers && !options_.skips_embedding; }

  std::unique_ptr<Checkpoint> open_source() const {
    FileSystem& files = system_files();
    const auto holds = [&](std::string_view name) {
      return files.status(join_path(source_, name)).has_value();
    };
    if (holds(kIndexName) || holds(kSingleShardName) || !is_folder(files, source_)) {
      return open_checkpoint(source_);
    }
    if (meta_.empty()) {
      fail_usage("{}: is not a checkpoint; with resident tensors, also give --meta", source_);
    }
    const std::string tensors =
        named_path(holds("tensors") ? join_path(source_, "tensors") : source_);
    std::vector<std::string> folders{tensors};
    if (file_name(tensors) == "tensors") folders.push_back(parent_path(tensors));
    check_as_written(files, meta_, job().is_dry_run);
    for (const std::string& folder : folders) {
      check_same_config(files, meta_, folder);
      check_as_written(files, folder, job().is_dry_run);
    }
    return std::make_unique<Checkpoint>(files, meta_, tensors);
  }

  // An indexer goes beside the spine, unless another tool has already put the same one there.
  std::vector<Plan> plan(const StoreSource& source, RunnableStore& store) const {
    std::vector<Plan> plans;
    if (has_indexer(source) && is_whole()) {
      const std::string prefix = indexer_prefix_for(store.spine);
      store.indexer = prefix + ".bin";
      const bool is_ours = find_manifest(system_files(), prefix) == manifest_path_for(prefix);
      if (is_ours || job().force || !system_files().status(store.indexer)) {
        plans.push_back(plan_indexer(source, prefix));
      } else if (!is_indexer_of(source, *open_input(system_files(), 0, ".", store.indexer))) {
        fail_usage("{}: is another checkpoint's; move it away, or add --force to replace it",
                   store.indexer);
      }
    }
    plans.push_back(plan_spine(source, store.spine, options_));
    return plans;
  }

  std::string source_;
  std::string meta_;
  std::string output_;
  SpineOptions options_;
};

}  // namespace

std::unique_ptr<Command> spine_command() { return std::make_unique<SpineCommand>(); }

}  // namespace kconv
