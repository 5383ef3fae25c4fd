#include "verify/spine.h"

#include "formats/indexer_file.h"
#include "quant/error.h"
#include "verify/sizes.h"

namespace kconv {
namespace {

// Both readers check every offset and size.
template <class Read>
void report_if_malformed(const std::string& path, Verdict& verdict, Read read) {
  try {
    read();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
    verdict.problems.push_back({ProblemKind::kMalformed, path, error.what()});
  }
}

}  // namespace

std::optional<Spine> check_spine(FileSystem& files, const std::string& path, Verdict& verdict) {
  const std::optional<FileStatus> status = files.status(path);
  std::optional<Spine> spine;
  if (!status) {
    verdict.problems.push_back(size_problem(path, FolderSizes::kAbsent, 0));
    return spine;
  }
  report_if_malformed(path, verdict, [&] { spine.emplace(read_gguf(files, path)); });
  if (!spine) return spine;

  const uint64_t hole_bytes = spine->full_bytes - spine->real_bytes;
  if (status->size_bytes == spine->full_bytes) {
    if (hole_bytes < 256 * kKiB || status->allocated_bytes < spine->real_bytes + hole_bytes / 2) {
      return spine;
    }
    verdict.warnings.push_back(
        fmt::format("{0}: is no longer sparse: a copy filled in its hole, which wastes {1} bytes; "
                    "free them with \"fallocate --dig-holes {0}\"",
                    path, status->allocated_bytes - spine->real_bytes));
  } else if (status->size_bytes == spine->real_bytes &&
             files.status(path + std::string(kCompactNoteEnding))) {
    verdict.warnings.push_back(
        fmt::format("{0}: is compact; before ds4 opens it, run \"truncate -s {1} {0}\"", path,
                    spine->full_bytes));
  } else {
    verdict.problems.push_back(size_problem(path, status->size_bytes, spine->full_bytes));
  }
  return spine;
}

void check_indexer(FileSystem& files, const std::string& prefix, Verdict& verdict) {
  const std::string path = prefix + ".bin";
  if (!files.status(path)) {
    verdict.warnings.push_back(path +
                               ": is missing, and K3.1 needs it for long texts; write it with "
                               "\"kconv extract --out-indexer\"");
    return;
  }
  report_if_malformed(path, verdict, [&] {
    InputFiles inputs;
    read_indexer(add_input(files, inputs, ".", path));
    ++verdict.file_count;
    verdict.size_bytes += inputs.front()->status.size_bytes;
  });
}

}  // namespace kconv
