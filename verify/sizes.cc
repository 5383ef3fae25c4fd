#include "verify/sizes.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <unordered_set>

#include "formats/io/path.h"

namespace kconv {
namespace {

constexpr size_t kFilesPerTask = 512;
constexpr uint64_t kAbsent = UINT64_MAX;

struct Folder {
  std::string path;
  std::unique_ptr<Directory> directory;  // null if there is no such folder
  std::vector<std::string_view> present;
  std::vector<std::string> listing;
};

// A run of the expected files that lie in one folder.
struct Task {
  Folder* folder;
  size_t first;
  size_t end;
};

std::string_view folder_of(std::string_view path) {
  const size_t slash = path.rfind('/');
  return slash == std::string_view::npos ? "." : path.substr(0, slash);
}

// Shares the path's terminator.
const char* last_name(const std::string& path) { return path.c_str() + (path.rfind('/') + 1); }

void report_strays(Folder& folder, const std::string& own_manifest, Verdict& verdict) {
  if (folder.listing.size() == folder.present.size()) return;
  const std::unordered_set<std::string_view> known(folder.present.begin(), folder.present.end());
  std::erase_if(folder.listing, [&](const std::string& name) {
    // Folders beside the files, such as lost+found or a hub client's cache, confuse no loader.
    return known.contains(name) || name == own_manifest ||
           folder.directory->status(name.c_str()).value_or(FileStatus{}).is_directory;
  });
  std::sort(folder.listing.begin(), folder.listing.end());
  for (const std::string& name : folder.listing) {
    const std::string path = join_path(folder.path, name);
    verdict.problems.push_back(
        {ProblemKind::kStray, path, path + ": is not part of this artifact"});
  }
}

}  // namespace

std::vector<bool> check_sizes(FileSystem& files, const std::string& root,
                              std::span<const ManifestFile> expected, bool owns_root,
                              const VerifyOptions& options, Verdict& verdict) {
  std::map<std::string_view, Folder> folders;
  std::vector<Folder*> listed;
  std::vector<Task> tasks;
  for (size_t first = 0; first < expected.size(); first = tasks.back().end) {
    const std::string_view name = folder_of(expected[first].path);
    Folder& folder = folders[name];
    if (folder.path.empty()) {
      folder.path = join_path(root, name);
      if (files.status(folder.path).value_or(FileStatus{}).is_directory) {
        folder.directory = files.open_directory(folder.path);
        if (owns_root) listed.push_back(&folder);
      }
    }
    size_t end = first + 1;
    while (end < std::min(first + kFilesPerTask, expected.size()) &&
           folder_of(expected[end].path) == name) {
      ++end;
    }
    tasks.push_back({&folder, first, end});
  }

  // Listings come first, because each is one long task.
  std::vector<uint64_t> sizes(expected.size(), kAbsent);
  const auto examine = [&](size_t, size_t index) {
    if (index < listed.size()) {
      listed[index]->listing = listed[index]->directory->names();
      return;
    }
    const Task& task = tasks[index - listed.size()];
    if (!task.folder->directory) return;
    // Threads that shared one descriptor would fight over its reference count.
    const std::unique_ptr<Directory> directory = files.open_directory(task.folder->path);
    for (size_t i = task.first; i < task.end; ++i) {
      const std::optional<FileStatus> status = directory->status(last_name(expected[i].path));
      if (status && status->is_regular) sizes[i] = status->size_bytes;
    }
  };
  // Twice the cores, since with a cold cache the lanes wait on the disk.
  run_lanes(2 * resolve_threads(options.threads), listed.size() + tasks.size(), options.supervision,
            examine, [] {});
  for (const Task& task : tasks) {
    for (size_t i = task.first; i < task.end; ++i) {
      if (sizes[i] != kAbsent) task.folder->present.emplace_back(last_name(expected[i].path));
    }
  }

  std::vector<bool> passed(expected.size());
  for (size_t i = 0; i < expected.size(); ++i) {
    ++verdict.file_count;
    verdict.size_bytes += expected[i].size_bytes;
    passed[i] = sizes[i] == expected[i].size_bytes;
    if (passed[i]) continue;
    const std::string path = join_path(root, expected[i].path);
    verdict.problems.push_back(sizes[i] == kAbsent
                                   ? Problem{ProblemKind::kMissing, path, path + ": is missing"}
                                   : Problem{ProblemKind::kWrongSize, path,
                                             fmt::format("{}: has {} bytes, expected {}", path,
                                                         sizes[i], expected[i].size_bytes)});
  }
  for (Folder* folder : listed) report_strays(*folder, file_name(options.manifest), verdict);
  return passed;
}

}  // namespace kconv
