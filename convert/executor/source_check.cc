#include "convert/executor/source_check.h"

#include <algorithm>
#include <map>

#include "convert/executor/source_pass.h"
#include "convert/piece_check.h"
#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

void check_values(const JobContext& job, JobState& state) {
  const uint64_t total_bytes = share_bytes(job) - finished_bytes(job, state);
  std::atomic<uint64_t> done_bytes = 0;
  const auto check = [&](const PieceMaker& maker, std::span<const Batch> batches) {
    maker.check_loaded();
    for (const Piece& piece : batches.front().run(job.plan).pieces(job.plan)) {
      done_bytes += batches.size() * piece.size_bytes;
    }
  };
  ZeroRanges zeros;
  SourcePass(job, zeros).run(make_batches(job, state), check, [&] {
    if (total_bytes == 0) return;
    job.options.supervision.report({"checking the source", done_bytes, total_bytes});
  });
  state.findings.add({zeros.take()});
}

}  // namespace

void demand_downloads(const JobContext& job, const JobState& state) {
  const Plan& plan = job.plan;
  for (const uint32_t input : state.findings.checked) job.downloads.trust(input);
  if (job.downloads.hashes().is_empty()) return;
  // A shard falls to whoever writes the last file that is made from it.
  std::map<uint32_t, bool> is_ours;
  for (size_t i = 0; i < plan.files.size(); ++i) {
    if (!plan.files[i].is_selected && !job.share[i]) continue;
    for (const uint32_t input : inputs_of(plan, plan.pieces_of(plan.files[i]))) {
      is_ours[input] = job.share[i];
    }
  }
  for (const InputFile* input : plan.source.bulk_inputs()) {
    if (is_ours[input->index]) job.downloads.demand(input->index);
  }
  if (plan.source.imatrix == nullptr) return;
  // Its values are part of the plan, so no work is worth starting with a damaged one.
  const auto imatrix = static_cast<uint32_t>(plan.source.inputs().size() - 1);
  job.downloads.demand(imatrix);
  job.downloads.finish({&imatrix, 1}, 1);
}

void find_own_damage(FileSystem& files, const PlanSource& source,
                     std::span<const InputFile* const> inputs, size_t lanes,
                     const Supervision& supervision, const OwnDamageReport& report) {
  const std::string artifact = source.gguf != nullptr
                                   ? artifact_of_gguf(files, source.shards().front()->path)
                                   : files.follow_links(source.folder());
  const std::string path = manifest_path_for(artifact);
  if (!files.status(path).value_or(FileStatus{}).is_regular ||
      !starts_as_manifest(*files.open(path, Access::kRead))) {
    return;
  }
  ManifestReader manifest(files, path);
  ManifestHead head = manifest.head();
  // Splits may share their name with a folder.
  if (head.is_folder != (source.gguf == nullptr)) return;
  head.follow_rename(artifact);
  const std::string root = head.is_folder ? artifact : parent_path(artifact);
  std::vector<const InputFile*> listed;
  std::vector<bool> readable;
  for (const ManifestFile& file : head.files) {
    const std::optional<FileStatus> status = files.status(join_path(root, file.path));
    const auto input = std::ranges::find_if(
        inputs, [&](const InputFile* one) { return status && status->same_file(one->status); });
    listed.push_back(input != inputs.end() ? *input : nullptr);
    readable.push_back(input != inputs.end() && status->size_bytes == file.size_bytes);
  }
  find_damaged_pieces(files, root, head, manifest, readable, lanes, supervision,
                      [&](const std::string&, const ManifestPiece& piece) {
                        report(*listed[piece.file], piece, path);
                      });
}

void check_own_source(const JobContext& job) {
  const PlanSource& source = job.plan.source;
  // Once a shard is gone, this has been done.
  if (source.has_consumed()) return;
  find_own_damage(
      job.files, source, source.inputs(), job.budget.lanes, job.options.supervision,
      [&](const InputFile& input, const ManifestPiece& piece, const std::string& manifest) {
        const bool consumes = job.options.consumption != nullptr;
        if (piece.type.empty() && !consumes) return;
        fail_input(
            "{}: wrong checksum for \"{}\"; repair it before it {}, or if it was edited on purpose "
            "delete {}",
            input.path, piece.tensor, consumes ? "is consumed" : "replaces anything", manifest);
      });
}

void check_source(const JobContext& job, JobState& state) {
  check_own_source(job);
  check_values(job, state);
  job.downloads.finish_all(job.budget.lanes);
}

}  // namespace kconv
