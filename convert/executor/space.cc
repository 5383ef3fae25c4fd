#include "convert/executor/space.h"

#include "convert/consumption.h"
#include "convert/executor/batches.h"
#include "convert/executor/output_set.h"
#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Generous sizes of a piece's and a source tensor's records, in the journal and manifest together.
constexpr uint64_t kRecordBytesPerPiece = 600;
constexpr uint64_t kRecordBytesPerTensor = 160;

struct FolderNeeds {
  uint64_t lasting_bytes = 0;
  // Sizes that are needed twice, but only until a new file takes an old one's place.
  std::vector<uint64_t> passing_bytes;
};

// A filesystem without holes writes out every zero, so the first try is a small one.
bool has_holes(File& file, uint64_t length_bytes) {
  const uint64_t trial_bytes = std::min(16 * kMiB, length_bytes);
  file.extend(trial_bytes);
  file.sync();
  if (file.status().allocated_bytes > std::max(trial_bytes / 2, 64 * kKiB)) return false;
  file.extend(length_bytes);
  return true;
}

uint64_t device_of(FileSystem& files, const std::string& path) {
  return files.status(nearest_existing(files, path)).value_or(FileStatus{}).device;
}

// For each device, how far below the sum of its writes the most that it ever has to hold is, when
// the shards go as soon as they can.
std::map<uint64_t, uint64_t> saved_by_consuming(const JobContext& job, const JobState& state) {
  const std::vector<Batch> batches = make_batches(job, state);
  const std::vector<size_t> uses = last_uses(job.plan, batches);
  std::multimap<size_t, const FileStatus*> deletions;
  for (const Consumption::Shard& shard : job.options.consumption->shards) {
    const FileStatus& status = shard.input->status;
    if (shard.reason_to_keep.empty() && !status.is_consumed && status.names == 1) {
      deletions.emplace(uses[shard.input->index], &status);
    }
  }
  struct Usage {
    int64_t written = 0;
    int64_t freed = 0;
    int64_t peak = 0;
  };
  std::map<uint64_t, Usage> by_device;
  std::map<std::string, uint64_t> devices;
  for (size_t i = 0; i < batches.size(); ++i) {
    for (auto [one, end] = deletions.equal_range(i); one != end; ++one) {
      by_device[one->second->device].freed += static_cast<int64_t>(one->second->allocated_bytes);
    }
    const std::string folder =
        parent_path(job.paths.temporary_path(job.plan.files[batches[i].file].path));
    if (!devices.contains(folder)) devices[folder] = device_of(job.files, folder);
    Usage& usage = by_device[devices[folder]];
    for (const Piece& piece : batches[i].run(job.plan).pieces(job.plan)) {
      usage.written += piece.size_bytes;
    }
    usage.peak = std::max(usage.peak, usage.written - usage.freed);
  }
  std::map<uint64_t, uint64_t> saved;
  for (const auto& [device, usage] : by_device) saved[device] = usage.written - usage.peak;
  return saved;
}

}  // namespace

void SpaceNeeds::add(const JobContext& job, const JobState& state) {
  const Plan& plan = job.plan;
  const auto allocated = [&](const std::string& path) {
    return job.files.status(path).value_or(FileStatus{}).allocated_bytes;
  };
  std::map<std::string, FolderNeeds> by_folder;
  by_folder[parent_path(job.paths.manifest())].lasting_bytes =
      state.is_finished ? 0
                        : plan.pieces.size() * kRecordBytesPerPiece +
                              plan.source.tensor_count() * kRecordBytesPerTensor;
  for (size_t i = 0; i < plan.files.size(); ++i) {
    const PlannedFile& file = plan.files[i];
    if (!file.is_selected || state.files[i] == FileState::kPublished ||
        state.files[i] == FileState::kRecalled) {
      continue;
    }
    const std::string temporary = job.paths.temporary_path(file.path);
    uint64_t size = round_up(file.size_bytes, kStreamAlignment);
    size -= std::min(size, allocated(temporary));
    FolderNeeds& needs = by_folder[parent_path(temporary)];
    const uint64_t freed =
        plan.is_in_place ? std::min(size, allocated(job.paths.final_path(file.path))) : 0;
    needs.lasting_bytes += size - freed;
    if (freed != 0) needs.passing_bytes.push_back(freed);
  }

  for (auto& [folder, needs] : by_folder) {
    const std::string existing = nearest_existing(job.files, folder);
    Space& space = by_device_[device_of(job.files, existing)];
    space = {existing, space.needed_bytes + needs.lasting_bytes, job.files.free_bytes(existing)};
    std::ranges::sort(needs.passing_bytes, std::greater());
    needs.passing_bytes.resize(kMostOpenFiles + 2 * job.budget.lanes);
    for (const uint64_t bytes : needs.passing_bytes) space.needed_bytes += bytes;
  }
  if (job.options.consumption == nullptr || state.keeps_source) return;
  const std::map<uint64_t, uint64_t> saved = saved_by_consuming(job, state);
  for (auto& [device, space] : by_device_) {
    if (saved.contains(device)) {
      space.needed_bytes -= std::min(space.needed_bytes, saved.at(device));
    }
  }
}

Space SpaceNeeds::tightest() const {
  const auto spare = [](const auto& entry) { return entry.second.spare_bytes(); };
  return std::ranges::min_element(by_device_, {}, spare)->second;
}

void check_holes(const JobContext& job, const JobState& state) {
  for (size_t i = 0; i < job.plan.files.size(); ++i) {
    const PlannedFile& file = job.plan.files[i];
    if (file.hole_bytes == 0 || !job.share[i] || state.files[i] != FileState::kUnstarted) {
      continue;
    }
    const std::string temporary = job.paths.temporary_path(file.path);
    const std::string trial = join_path(nearest_existing(job.files, parent_path(temporary)),
                                        file_name(temporary) + ".trial");
    std::string cause = "its filesystem has no holes";
    bool is_possible = false;
    {
      const std::unique_ptr<File> opened = job.files.open(trial, Access::kCreate);
      try {
        is_possible = has_holes(*opened, file.length_bytes());
      } catch (const Error&) {
        cause = "its filesystem, or \"ulimit -f\", allows no file of that length";
      }
    }
    job.files.remove(trial);
    if (is_possible) continue;
    fail_resource(
        "{}: is to be {} bytes long and mostly a hole, but {}; write it to ext4, XFS, Btrfs or "
        "ZFS, or add --compact",
        job.paths.final_path(file.path), file.length_bytes(), cause);
  }
}

}  // namespace kconv
