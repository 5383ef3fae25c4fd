#include "runtime/eval/model_stamp.h"

#include "formats/io/path.h"

namespace kconv {

Hash stamp_of(const LoadedModel& loaded) {
  Hasher hasher;
  const auto add = [&](const std::string& path, const FileStatus& status) {
    hasher.add_field(system_files().follow_links(absolute_path(path)));
    hasher.add_field(status.size_bytes);
    hasher.add_field(static_cast<uint64_t>(status.modified_ns));
    hasher.add_field(static_cast<uint64_t>(status.changed_ns));
  };
  for (const auto& input : loaded.inputs()) add(input->path, input->status);
  if (loaded.experts() == nullptr) return hasher.result();
  for (const std::string& home : loaded.experts()->homes()) {
    if (!is_folder(system_files(), home)) continue;
    for (const std::string& name : sorted_names(system_files(), home)) {
      if (!ExpertId::parse(name)) continue;
      const std::string path = join_path(home, name);
      add(path, system_files().status(path).value_or(FileStatus{}));
    }
  }
  return hasher.result();
}

}  // namespace kconv
