#include "formats/git_clone.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>

#include "formats/digests.h"
#include "formats/io/path.h"
#include "formats/limits.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Empty if it is absent, or someone else's.
std::string text_of_git_file(FileSystem& files, const std::string& path) {
  try {
    if (!files.status(path).value_or(FileStatus{}).is_regular) return "";
    return read_within(kJsonFileLimit, *files.open(path, Access::kRead), path);
  } catch (const Error&) {
    return "";
  }
}

// In a submodule or a worktree, ".git" is a file that names it.
std::string git_folder_of(FileSystem& files, const std::string& clone) {
  constexpr std::string_view kKey = "gitdir: ";
  std::string path = join_path(clone, ".git");
  const std::string text = text_of_git_file(files, path);
  if (!text.starts_with(kKey)) return path;
  return join_path(clone, text.substr(kKey.size(), text.find_first_of("\r\n") - kKey.size()));
}

std::vector<std::string> lfs_patterns(const std::string& attributes) {
  std::vector<std::string> patterns;
  std::istringstream lines(attributes);
  for (std::string line; std::getline(lines, line);) {
    if (line.find(" filter=lfs") == std::string::npos) continue;
    patterns.push_back(line.substr(0, line.find(' ')));
  }
  return patterns;
}

uint32_t big_endian(std::string_view bytes) {
  uint32_t value = 0;
  for (const char byte : bytes) value = value << 8 | static_cast<uint8_t>(byte);
  return value;
}

// Version 4 of the index starts a path with how much to drop from the end of the one before.
size_t take_dropped_count(std::string_view& rest) {
  size_t count = 0;
  while (!rest.empty()) {
    const auto byte = static_cast<uint8_t>(rest.front());
    rest.remove_prefix(1);
    count += byte & 0x7F;
    if (byte < 0x80) break;
    count = (count + 1) << 7;
  }
  return count;
}

std::vector<TrackedFile> read_git_index(std::string_view index) {
  constexpr size_t kHeaderBytes = 12;
  constexpr size_t kModifiedAt = 8;
  constexpr size_t kModeAt = 24;
  constexpr size_t kIdAt = 40;
  constexpr size_t kFlagsAt = 60;
  constexpr uint32_t kRegularMode = 8;
  // A file with these is yet to be added, is left out of the checkout, or is in a conflict.
  constexpr uint32_t kMoreFlags = 0x4000;
  constexpr uint32_t kStage = 0x3000;
  std::vector<TrackedFile> found;
  if (index.size() < kHeaderBytes || !index.starts_with("DIRC")) return found;
  const bool shares_prefixes = big_endian(index.substr(4, 4)) == 4;
  std::string_view rest = index.substr(kHeaderBytes);
  std::string path;
  for (uint32_t left = big_endian(index.substr(8, 4)); left > 0 && rest.size() > kFlagsAt + 4;
       --left) {
    const std::string_view entry = rest;
    const uint32_t flags = big_endian(entry.substr(kFlagsAt, 2));
    rest.remove_prefix(kFlagsAt + ((flags & kMoreFlags) != 0 ? 4 : 2));
    path.resize(shares_prefixes ? path.size() - std::min(path.size(), take_dropped_count(rest))
                                : 0);
    const std::string_view name = rest.substr(0, rest.find('\0'));
    path += name;
    const size_t size_bytes = entry.size() - rest.size() + name.size() + 1;
    rest = entry.substr(
        std::min<size_t>(entry.size(), shares_prefixes ? size_bytes : round_up(size_bytes, 8)));
    if (big_endian(entry.substr(kModeAt, 4)) >> 12 != kRegularMode || path.empty() ||
        path.size() > kNameLimit.most || (flags & (kMoreFlags | kStage)) != 0) {
      continue;
    }
    const Bytes id = bytes_of(entry.substr(kIdAt, kFlagsAt - kIdAt));
    found.push_back({.path = path,
                     .blob_id = fmt::format("{:02x}", fmt::join(id, "")),
                     .modified_seconds = big_endian(entry.substr(kModifiedAt, 4))});
  }
  return found;
}

}  // namespace

std::vector<TrackedFile> tracked_files_of(FileSystem& files, const std::string& folder) {
  const std::vector<std::string> patterns =
      lfs_patterns(text_of_git_file(files, join_path(folder, ".gitattributes")));
  if (patterns.empty()) return {};
  const std::string git = git_folder_of(files, folder);
  std::string config = text_of_git_file(files, git + "/config");
  if (config.empty()) config = text_of_git_file(files, git + "/../../config");  // a worktree's
  // With no remote it is the user's own work. With SHA-256 its ids are longer.
  if (config.find("[remote ") == std::string::npos ||
      config.find("objectformat = sha256") != std::string::npos) {
    return {};
  }
  std::vector<TrackedFile> tracked = read_git_index(text_of_git_file(files, git + "/index"));
  for (TrackedFile& file : tracked) {
    file.is_pointer = std::ranges::any_of(patterns, [&](const std::string& pattern) {
      return pattern == file.path ||
             (pattern.starts_with("*.") && file.path.ends_with(pattern.substr(1)));
    });
  }
  return tracked;
}

std::string blob_header(uint64_t size_bytes) { return fmt::format("blob {}{}", size_bytes, '\0'); }

std::string blob_id(std::string_view contents) {
  ShaHasher hasher(ShaHasher::Kind::kSha1);
  hasher.add(bytes_of(blob_header(contents.size())));
  hasher.add(bytes_of(contents));
  return hasher.finish();
}

std::string pointer_id(std::string_view sha256, uint64_t size_bytes) {
  return blob_id(fmt::format("{}\noid sha256:{}\nsize {}\n", kPointerStart, sha256, size_bytes));
}

}  // namespace kconv
