#include "formats/io/file_system.h"

#include <algorithm>

#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {

std::string FileSystem::follow_links(const std::string& path) {
  constexpr int kMostLinks = 40;
  std::string current = named_path(path);
  for (int links = 0; links < kMostLinks; ++links) {
    std::optional<std::string> target = read_link(current);
    if (!target) return current;
    current = std::move(*target);
  }
  fail_resource("{}: is a loop of symbolic links; check the path", path);
}

std::string read_whole(const File& file) {
  std::string text(file.status().size_bytes, '\0');
  file.read(0, writable_bytes(std::span(text)));
  return text;
}

std::string read_whole(FileSystem& files, const std::string& path) {
  return read_whole(*files.open(path, Access::kRead));
}

bool file_starts_with(const File& file, std::string_view magic) {
  std::string start(magic.size(), '\0');
  if (file.status().size_bytes >= start.size()) file.read(0, writable_bytes(std::span(start)));
  return start == magic;
}

bool is_folder(FileSystem& files, const std::string& path) {
  return files.status(path).value_or(FileStatus{}).is_directory;
}

std::vector<std::string> sorted_names(FileSystem& files, const std::string& folder) {
  std::vector<std::string> names = files.open_directory(folder)->names();
  std::sort(names.begin(), names.end());
  return names;
}

std::string nearest_existing(FileSystem& files, std::string path) {
  while (!files.status(path) && parent_path(path) != path) path = parent_path(path);
  return path;
}

void check_creatable(FileSystem& files, const std::string& path) {
  const std::string folder = nearest_existing(files, parent_path(path));
  if (!is_folder(files, folder) || !files.is_writable(folder)) {
    fail_resource("{}: cannot be created; choose a folder that is writable", path);
  }
}

void write_whole(FileSystem& files, const std::string& path, std::span<const Bytes> parts) {
  const std::string temporary = temporary_beside(path);
  try {
    const std::unique_ptr<File> file = files.open(temporary, Access::kCreate);
    uint64_t offset = 0;
    for (const Bytes part : parts) {
      file->write(offset, part);
      offset += part.size();
    }
    file->sync();
    files.rename(temporary, path);
  } catch (...) {
    files.remove(temporary);
    throw;
  }
  files.sync_directory(parent_path(path));
}

}  // namespace kconv
