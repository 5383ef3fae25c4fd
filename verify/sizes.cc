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

// The expected files of one folder.
struct Folder {
  std::string path;
  std::unique_ptr<Directory> directory;  // null if there is no such folder
  std::vector<std::string_view> names;
  std::vector<std::string> strays;
};

std::pair<std::string_view, std::string_view> folder_and_name(std::string_view path) {
  const size_t slash = path.rfind('/');
  return {slash == std::string_view::npos ? "." : path.substr(0, slash), path.substr(slash + 1)};
}

void find_strays(Folder& folder, const std::string& own_manifest) {
  if (!folder.directory) return;
  const std::unordered_set<std::string_view> known(folder.names.begin(), folder.names.end());
  for (const std::string& name : folder.directory->names()) {
    if (known.contains(name) || name == own_manifest || name == "lost+found") continue;
    // Folders beside the files, such as a hub client's cache, confuse no loader.
    if (!folder.directory->status(name).value_or(FileStatus{}).is_directory)
      folder.strays.push_back(name);
  }
  std::sort(folder.strays.begin(), folder.strays.end());
}

}  // namespace

std::vector<bool> check_sizes(FileSystem& files, const std::string& root,
                              std::span<const ManifestFile> expected, bool owns_root,
                              const VerifyOptions& options, Verdict& verdict) {
  std::map<std::string_view, Folder> folders;
  for (const ManifestFile& file : expected) {
    const auto [folder, name] = folder_and_name(file.path);
    folders[folder].names.push_back(name);
  }
  std::vector<Folder*> listed;
  for (auto& [name, folder] : folders) {
    folder.path = join_path(root, name);
    if (files.status(folder.path).value_or(FileStatus{}).is_directory) {
      folder.directory = files.open_directory(folder.path);
    }
    if (owns_root) listed.push_back(&folder);
  }

  // Listings come first, because each is one long task.
  std::vector<uint64_t> sizes(expected.size(), kAbsent);
  const auto examine = [&](size_t, size_t task) {
    if (task < listed.size()) {
      find_strays(*listed[task], file_name(options.manifest));
      return;
    }
    const size_t first = (task - listed.size()) * kFilesPerTask;
    for (size_t i = first; i < std::min(first + kFilesPerTask, expected.size()); ++i) {
      const auto [folder, name] = folder_and_name(expected[i].path);
      const Directory* directory = folders.at(folder).directory.get();
      const auto status =
          directory != nullptr ? directory->status(std::string(name)) : std::nullopt;
      if (status && status->is_regular) sizes[i] = status->size_bytes;
    }
  };
  // Twice the cores, since with a cold cache the lanes wait on the disk.
  run_lanes(2 * resolve_threads(options.threads),
            listed.size() + divide_up(expected.size(), kFilesPerTask), options.supervision, examine,
            [] {});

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
  for (const Folder* folder : listed) {
    for (const std::string& name : folder->strays) {
      const std::string path = join_path(folder->path, name);
      verdict.problems.push_back(
          {ProblemKind::kStray, path, path + ": is not part of this artifact"});
    }
  }
  return passed;
}

}  // namespace kconv
