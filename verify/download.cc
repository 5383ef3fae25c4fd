#include "verify/download.h"

#include <algorithm>
#include <set>

#include "formats/checkpoint.h"
#include "formats/download.h"
#include "formats/gguf.h"
#include "formats/io/path.h"
#include "formats/limits.h"
#include "quant/error.h"
#include "verify/checksums.h"
#include "verify/sizes.h"

namespace kconv {
namespace {

// The files without which the model does not load. Any other may have been left out on purpose.
std::set<std::string> needed_names(FileSystem& files, const std::string& path,
                                   const Download& download) {
  std::set<std::string> names;
  if (std::optional<SplitName> split = SplitName::parse(file_name(path))) {
    for (split->number = 1; split->number <= split->count; ++split->number) {
      names.insert(split->path());
    }
    return names;
  }
  const bool names_folder = is_folder(files, path);
  if (!names_folder) names.insert(file_name(path));
  for (const std::string_view name : {kConfigName, kSingleShardName, kIndexName}) {
    if (names_folder && download.find(name) != nullptr) names.emplace(name);
  }
  const std::string index = names_folder ? join_path(path, kIndexName) : path;
  if (!index.ends_with(".json") || !files.status(index)) return names;
  try {
    Json::parse_members(read_within(kJsonFileLimit, *files.open(index, Access::kRead), index),
                        index, "weight_map", [&](std::string_view, const Json& shard) {
                          if (stays_inside(shard.text())) names.insert(shard.text());
                        });
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;  // its own hash will show that
  }
  return names;
}

struct Candidate {
  std::string name;
  const PublishedFile* published;
  std::optional<Problem> problem;
};

void check_hashes(FileSystem& files, const std::string& folder, std::span<Candidate> candidates,
                  uint64_t total_bytes, const VerifyOptions& options) {
  std::vector<std::unique_ptr<StreamBuffer>> buffers(checking_lanes(options));
  std::atomic<uint64_t> done_bytes = 0;
  const auto advance = [&](uint64_t bytes) {
    done_bytes += bytes;
    options.supervision.check();
  };
  const auto check = [&](size_t lane, size_t i) {
    Candidate& one = candidates[i];
    if (one.problem) return;
    if (!buffers[lane]) buffers[lane] = std::make_unique<StreamBuffer>(8 * kMiB);
    const std::string path = join_path(folder, one.name);
    if (has_published_hash(*files.open(path, Access::kRead), *one.published, *buffers[lane],
                           advance)) {
      return;
    }
    one.problem = problem_with(ProblemKind::kBadChecksum, path,
                               "does not have the hash that it was published with");
  };
  run_lanes(buffers.size(), candidates.size(), options.supervision, check,
            [&] { options.supervision.report({"checking", done_bytes, total_bytes}); });
}

}  // namespace

std::optional<Verdict> check_download(FileSystem& files, const ModelLocation& location,
                                      const VerifyOptions& options) {
  const bool names_folder = is_folder(files, location.path);
  const std::string folder = names_folder ? location.path : parent_path(location.path);
  const Download download(files, folder);
  const std::set<std::string> needed = needed_names(files, location.path, download);
  std::set<std::string> names = needed;
  for (const auto& [name, published] : download.files) {
    if (names_folder) names.insert(name);
  }

  Verdict verdict{.basis = "download", .has_read_contents = true};
  std::vector<Candidate> candidates;
  for (const std::string& name : names) {
    const std::string path = join_path(folder, name);
    const std::optional<FileStatus> status = files.status(path);
    const PublishedFile* published = download.find(name);
    if (!status) {
      if (needed.contains(name)) {
        candidates.push_back({name, published, size_problem(path, FolderSizes::kAbsent, 0)});
      }
    } else if (published == nullptr) {
      verdict.warnings.push_back(path + ": has no record of its download, and was not checked");
    } else {
      candidates.push_back({name, published});
      ++verdict.file_count;
      verdict.size_bytes += status->size_bytes;
      const uint64_t expected = published->size_bytes.value_or(status->size_bytes);
      if (expected != status->size_bytes) {
        candidates.back().problem = size_problem(path, status->size_bytes, expected);
      }
    }
  }
  if (std::ranges::none_of(candidates, &Candidate::published)) return std::nullopt;

  check_hashes(files, folder, candidates, verdict.size_bytes, options);
  std::vector<std::string> bad;
  for (const Candidate& one : candidates) {
    if (!one.problem) continue;
    verdict.problems.push_back(*one.problem);
    bad.push_back(one.name);
  }
  if (!bad.empty()) verdict.download_command = download.command_for(bad);
  return verdict;
}

}  // namespace kconv
