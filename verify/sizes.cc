#include "verify/sizes.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <unordered_set>

#include "formats/checkpoint_entry.h"
#include "formats/io/path.h"

namespace kconv {
namespace {

constexpr size_t kFilesPerTask = 512;

std::vector<Problem> strays_among(std::vector<std::string> listing, const Directory& directory,
                                  const std::string& folder, std::span<const std::string> names,
                                  const VerifyOptions& options) {
  const std::unordered_set<std::string_view> known(names.begin(), names.end());
  std::erase_if(listing, [&](const std::string& name) {
    if (name == kTemplateFolder) {
      return std::ranges::any_of(names,
                                 [&](const std::string& own) { return own.starts_with(name); });
    }
    // Other folders beside the files, such as lost+found or a hub client's cache, confuse no
    // loader.
    const auto is_folder_here = [&](const std::string& other) {
      return directory.status(other.c_str()).value_or(FileStatus{}).is_directory;
    };
    return known.contains(name) || name == file_name(options.manifest) || is_folder_here(name) ||
           (name.ends_with(kManifestEnding) && is_folder_here(name.substr(0, name.rfind('.'))));
  });
  std::sort(listing.begin(), listing.end());
  std::vector<Problem> strays;
  strays.reserve(listing.size());
  for (const std::string& name : listing) {
    strays.push_back(
        problem_with(ProblemKind::kStray, join_path(folder, name), "is not part of this artifact"));
  }
  return strays;
}

}  // namespace

FolderSizes examine_folder(FileSystem& files, const std::string& folder,
                           std::span<const std::string> names, bool lists,
                           const VerifyOptions& options) {
  FolderSizes found{std::vector(names.size(), FolderSizes::kAbsent)};
  if (!is_folder(files, folder)) return found;
  std::vector<std::string> listing;
  // The listing comes first, because it is one long task.
  const auto examine = [&](size_t, size_t task) {
    // Threads that shared one descriptor would fight over its reference count.
    const std::unique_ptr<Directory> directory = files.open_directory(folder);
    if (task == 0) {
      if (lists) listing = directory->names();
      return;
    }
    for (size_t i = (task - 1) * kFilesPerTask; i < std::min(task * kFilesPerTask, names.size());
         ++i) {
      const std::optional<FileStatus> status = directory->status(names[i].c_str());
      if (status && status->is_regular) found.sizes[i] = status->size_bytes;
    }
  };
  // Twice the cores, since with a cold cache the lanes wait on the disk.
  run_lanes(2 * resolve_threads(options.threads), 1 + divide_up(names.size(), kFilesPerTask),
            options.supervision, examine, [] {});
  if (lists &&
      listing.size() + std::ranges::count(found.sizes, FolderSizes::kAbsent) != names.size()) {
    found.strays =
        strays_among(std::move(listing), *files.open_directory(folder), folder, names, options);
  }
  return found;
}

Problem size_problem(const std::string& path, uint64_t found_bytes, uint64_t expected_bytes) {
  if (found_bytes == FolderSizes::kAbsent) {
    return problem_with(ProblemKind::kMissing, path, "is missing");
  }
  return problem_with(ProblemKind::kWrongSize, path,
                      fmt::format("has {} bytes, expected {}", found_bytes, expected_bytes));
}

std::vector<bool> check_sizes(FileSystem& files, const std::string& root,
                              std::span<const ManifestFile> expected,
                              const std::vector<bool>& wanted, bool owns_root,
                              const VerifyOptions& options, Verdict& verdict) {
  std::map<std::string, std::vector<size_t>> by_folder;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (wanted[i]) by_folder[parent_path(expected[i].path)].push_back(i);
  }
  std::vector<bool> passed(expected.size());
  for (const auto& [folder, members] : by_folder) {
    std::vector<std::string> names;
    for (const size_t i : members) names.push_back(file_name(expected[i].path));
    const FolderSizes found =
        examine_folder(files, join_path(root, folder), names, owns_root, options);
    for (size_t i = 0; i < members.size(); ++i) {
      const ManifestFile& file = expected[members[i]];
      ++verdict.file_count;
      verdict.size_bytes += file.size_bytes - file.hole_bytes;
      passed[members[i]] = found.sizes[i] == file.size_bytes;
      if (!passed[members[i]]) {
        verdict.problems.push_back(
            size_problem(join_path(root, file.path), found.sizes[i], file.size_bytes));
      }
    }
    verdict.problems.insert(verdict.problems.end(), found.strays.begin(), found.strays.end());
  }
  return passed;
}

}  // namespace kconv
