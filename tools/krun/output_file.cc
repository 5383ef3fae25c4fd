#include "tools/krun/output_file.h"

#include "formats/expert_store.h"
#include "formats/io/path.h"
#include "formats/manifest.h"
#include "quant/error.h"

namespace kconv {

void prepare_output(const std::string& path, bool may_replace,
                    std::span<const LoadedModel* const> models, const std::string& text_path) {
  if (path.ends_with('/')) fail_usage("{}: names a folder; give a file's name", path);
  if (path.ends_with(kManifestEnding) || starts_like_expert(file_name(path))) {
    fail_usage("{}: has the name of a manifest or an expert file; choose another output", path);
  }
  FileSystem& files = system_files();
  check_creatable(files, path);
  // First, since "new/../model.gguf" names no file until "new" exists.
  files.make_directories(parent_path(path));
  for (const std::string& name : {path, temporary_beside(path)}) {
    const std::optional<FileStatus> existing = files.status(name);
    const auto refuse_same = [&](const std::string& input,
                                 const std::optional<FileStatus>& status) {
      if (!existing || !status || !status->same_file(*existing)) return;
      fail_usage("{}: is the same file as the input {}; choose another output", name, input);
    };
    for (const LoadedModel* model : models) {
      for (const auto& input : model->inputs()) refuse_same(input->path, input->status);
    }
    if (!text_path.empty()) refuse_same(text_path, files.status(text_path));
  }
  const std::optional<FileStatus> existing = files.status(path);
  if (existing && !existing->is_regular) {
    fail_usage("{}: exists and is not an ordinary file; choose another output", path);
  }
  if (existing && existing->size_bytes != 0 && !may_replace) {
    fail_usage("{}: already exists; add --force to replace it, or choose another output", path);
  }
}

}  // namespace kconv
