#include "formats/io/input_file.h"

#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {

std::unique_ptr<InputFile> open_input(FileSystem& files, uint32_t index, const std::string& folder,
                                      const std::string& name) {
  const std::string path = join_path(folder, name);
  std::unique_ptr<File> file = files.open(path, Access::kRead);
  const FileStatus status = file->status();
  if (status.size_bytes < kKiB && read_whole(*file).starts_with("version https://git-lfs")) {
    fail_input("{}: is a git-lfs pointer, not the file itself; run \"git lfs pull\" in its folder",
               path);
  }
  return std::make_unique<InputFile>(InputFile{index, name, path, std::move(file), status});
}

InputFile& add_input(FileSystem& files, InputFiles& inputs, const std::string& folder,
                     const std::string& name) {
  return *inputs.emplace_back(
      open_input(files, static_cast<uint32_t>(inputs.size()), folder, name));
}

}  // namespace kconv
