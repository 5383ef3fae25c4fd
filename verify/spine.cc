#include "verify/spine.h"

#include "formats/digests.h"
#include "formats/indexer_file.h"
#include "formats/limits.h"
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

Problem missing_indexer(const std::string& path) {
  return problem_with(ProblemKind::kMissing, path,
                      "is missing, and K3.1 needs it for long texts; write it with \"kconv extract "
                      "--out-indexer\"");
}

void check_indexer(FileSystem& files, const std::string& prefix, bool checksums, Verdict& verdict) {
  const std::string path = prefix + ".bin";
  for (const std::string& part : {path, prefix + ".json"}) {
    if (files.status(part)) continue;
    verdict.problems.push_back(missing_indexer(part));
    return;
  }
  report_if_malformed(path, verdict, [&] {
    InputFiles inputs;
    const InputFile& data = add_input(files, inputs, ".", path);
    const InputFile& text = add_input(files, inputs, ".", prefix + ".json");
    const std::vector<IndexerTensor> tensors = read_indexer(data);
    read_indexer_top_k(text);
    verdict.file_count += inputs.size();
    verdict.size_bytes += data.status.size_bytes + text.status.size_bytes;
    if (!checksums) return;
    const Json description = read_json(kConfigLimit, text);
    for (const IndexerTensor& tensor : tensors) {
      const Extent& place = tensor.stored.data;
      if (sha256_hex(data.file->map().subspan(place.offset_bytes, place.size_bytes)) !=
          listed_sha256(description, tensor)) {
        verdict.problems.push_back(
            problem_with(ProblemKind::kBadChecksum, path,
                         fmt::format("tensor \"{}\" of layer {} lacks the hash that {} gives",
                                     tensor.stored.name, tensor.layer, text.path)));
      }
    }
  });
}

}  // namespace kconv
