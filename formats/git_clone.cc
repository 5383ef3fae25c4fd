// The index has the id of each file's pointer, and git-lfs names its objects by their SHA-256. A
// pointer follows from its object's name and size, so the two are joined without unpacking
// anything.
#include "formats/git_clone.h"

#include <fmt/ranges.h>

#include <map>

#include "formats/download.h"
#include "formats/io/path.h"
#include "formats/limits.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::string_view kLfsObjects = ".git/lfs/objects";

// By the id of their pointers.
std::map<std::string, LargeFile> lfs_objects(FileSystem& files, const std::string& folder) {
  std::map<std::string, LargeFile> objects;
  for (const std::string& path : files_below(files, folder)) {
    const LargeFile file{
        .sha256 = file_name(path),
        .size_bytes = files.status(join_path(folder, path)).value_or(FileStatus{}).size_bytes};
    const std::string pointer =
        fmt::format("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize {}\n",
                    file.sha256, file.size_bytes);
    ShaHasher hasher(ShaHasher::Kind::kSha1);
    hasher.add(bytes_of(fmt::format("blob {}{}{}", pointer.size(), '\0', pointer)));
    objects.emplace(hasher.finish(), file);
  }
  return objects;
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

}  // namespace

bool is_lfs_clone(FileSystem& files, const std::string& folder) {
  try {
    return is_folder(files, join_path(folder, kLfsObjects)) &&
           files.status(join_path(folder, ".git/index"));
  } catch (const Error&) {  // it is someone else's
    return false;
  }
}

std::vector<LargeFile> large_files_of(FileSystem& files, const std::string& clone) {
  constexpr size_t kHeaderBytes = 12;
  constexpr size_t kModifiedAt = 8;
  constexpr size_t kIdAt = 40;
  constexpr size_t kFlagsAt = 60;
  constexpr uint32_t kHasMoreFlags = 0x4000;
  const std::map<std::string, LargeFile> objects =
      lfs_objects(files, join_path(clone, kLfsObjects));
  const std::string index_path = join_path(clone, ".git/index");
  const std::string index =
      read_within(kJsonFileLimit, *files.open(index_path, Access::kRead), index_path);
  std::vector<LargeFile> found;
  if (index.size() < kHeaderBytes || !index.starts_with("DIRC")) return found;
  const bool shares_prefixes = big_endian(index.substr(4, 4)) == 4;
  std::string_view rest = std::string_view(index).substr(kHeaderBytes);
  std::string path;
  for (uint32_t left = big_endian(index.substr(8, 4)); left > 0 && rest.size() > kFlagsAt + 4;
       --left) {
    const std::string_view entry = rest;
    rest.remove_prefix(kFlagsAt +
                       ((big_endian(entry.substr(kFlagsAt, 2)) & kHasMoreFlags) != 0 ? 4 : 2));
    path.resize(shares_prefixes ? path.size() - std::min(path.size(), take_dropped_count(rest))
                                : 0);
    const std::string_view name = rest.substr(0, rest.find('\0'));
    path += name;
    const size_t size_bytes = entry.size() - rest.size() + name.size() + 1;
    rest = entry.substr(
        std::min<size_t>(entry.size(), shares_prefixes ? size_bytes : round_up(size_bytes, 8)));
    const Bytes id = bytes_of(entry.substr(kIdAt, kFlagsAt - kIdAt));
    const auto object = objects.find(fmt::format("{:02x}", fmt::join(id, "")));
    if (object == objects.end()) continue;
    found.push_back({path, object->second.sha256, object->second.size_bytes,
                     big_endian(entry.substr(kModifiedAt, 4))});
  }
  return found;
}

}  // namespace kconv
