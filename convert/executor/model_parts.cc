#include "convert/executor/model_parts.h"

#include <algorithm>

#include "convert/text.h"
#include "formats/gguf.h"
#include "formats/indexer_file.h"
#include "formats/io/path.h"
#include "formats/store_location.h"
#include "formats/text_decoder.h"
#include "quant/error.h"

namespace kconv {
namespace {

bool starts_as_text(const File& file, const std::string& path) {
  std::string start(std::min(file.status().size_bytes, 4 * kKiB), '\0');
  file.read(0, writable_bytes(std::span(start)));
  try {
    std::string text;
    TextDecoder(path).decode(start, false, text);
    return true;
  } catch (const Error&) {
    return false;
  }
}

bool marks_checkpoint(const std::string& name) {
  return name == kConfigName || name == kAdapterConfigName || name == kSpineName ||
         name.ends_with(".safetensors.index.json");
}

bool starts_with(FileSystem& files, const std::string& path, std::string_view magic) {
  const FileStatus status = files.status(path).value_or(FileStatus{});
  if (!status.is_regular || status.size_bytes < magic.size()) return false;
  std::string start(magic.size(), '\0');
  files.open(path, Access::kRead)->read(0, writable_bytes(std::span(start)));
  return start == magic;
}

void refuse_replacing(FileSystem& files, const std::string& path, bool is_spine) {
  const FileStatus status = files.status(path).value_or(FileStatus{});
  if (!status.is_regular || status.size_bytes == 0) return;
  if (!path.ends_with(".gguf") && !starts_with(files, path, kGgufMagic)) {
    refuse_if_part_of_model(files, path);
  }
  if (!is_spine && file_name(path) == kSpineName &&
      holds_experts(files, join_path(parent_path(path), kExpertFolder))) {
    fail_usage("{}: is the spine of a store; delete it, or choose another output", path);
  }
}

}  // namespace

// Weights come in too many formats to list, so only text that is beside no model is cleared.
void refuse_if_part_of_model(FileSystem& files, const std::string& path) {
  if (!starts_as_text(*files.open(path, Access::kRead), path) ||
      file_name(path).find(kManifestEnding) != std::string::npos ||
      (path.ends_with(".json") &&
       starts_with(files, stem_of(path, "json") + "bin", kIndexerMagic)) ||
      std::ranges::any_of(sorted_names(files, parent_path(path)), marks_checkpoint)) {
    fail_usage(
        "{}: already exists, and may be part of a model, which not even --force replaces with "
        "this; choose another output",
        path);
  }
}

void refuse_replacing_part_of_model(FileSystem& files, const Plan& plan) {
  if (plan.stage == "extract --out-indexer" &&
      starts_with(files, plan.artifact + ".bin", kIndexerMagic)) {
    return;
  }
  for (const PlannedFile& file : plan.files) {
    refuse_replacing(files, plan.real_path(file.path), plan.stage == "spine");
  }
}

}  // namespace kconv
