#include "tools/krun/output_file.h"

#include "convert/executor/model_parts.h"
#include "convert/executor/only_copy.h"
#include "formats/expert_store.h"
#include "formats/gguf_draft.h"
#include "formats/imatrix.h"
#include "formats/io/path.h"
#include "formats/manifest.h"
#include "formats/safetensors.h"
#include "quant/error.h"
#include "runtime/eval/saved_base.h"

namespace kconv {
namespace {

// False if the reader finds the file invalid.
template <class Reader>
bool is_read_by(const Reader& reader) {
  try {
    return reader();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kResource) throw;
    return false;
  }
}

// One that is cut short still counts, by its first key.
bool is_earlier_result(FileSystem& files, const std::string& path) {
  const std::unique_ptr<File> file = files.open(path, Access::kRead);
  return starts_with_type(*file, kSavedBaseType) || starts_with_type(*file, "imatrix") ||
         holds_only_logits(path) ||
         is_read_by([&] { return !read_imatrix(files, path).entries.empty(); });
}

}  // namespace

bool holds_only_logits(const std::string& path) {
  if (!system_files().status(path).value_or(FileStatus{}).is_regular) return false;
  return is_read_by([&] {
    InputFiles inputs;
    std::vector<StoredTensor> tensors;
    read_safetensors_header(add_input(system_files(), inputs, ".", path), tensors);
    return tensors.size() == 1 && tensors.front().name == "logits";
  });
}

std::unique_ptr<OutputLock> prepare_output(const std::string& path, bool may_replace,
                                           std::span<const LoadedModel* const> models,
                                           const std::string& text_path) {
  if (path.ends_with('/')) fail_usage("{}: names a folder; give a file's name", path);
  if (path.ends_with(kManifestEnding) || starts_like_expert(file_name(path))) {
    fail_usage("{}: has the name of a manifest or an expert file; choose another output", path);
  }
  FileSystem& files = system_files();
  check_creatable(files, path);
  // First, since "new/../model.gguf" names no file until "new" exists.
  files.make_directories(parent_path(path));
  auto lock = std::make_unique<OutputLock>(files, path);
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
  refuse_if_only_copy(files, path);
  if (!existing || existing->size_bytes == 0) return lock;
  if (!is_earlier_result(files, path)) refuse_if_part_of_model(files, path);
  if (!may_replace) {
    fail_usage("{}: already exists; add --force to replace it, or choose another output", path);
  }
  return lock;
}

}  // namespace kconv
