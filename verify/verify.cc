// Decides what an artifact is to be compared with.
#include "verify/verify.h"

#include <algorithm>
#include <array>

#include "formats/checkpoint.h"
#include "formats/gguf.h"
#include "formats/io/path.h"
#include "formats/journal.h"
#include "formats/model_location.h"
#include "quant/error.h"
#include "verify/checksums.h"
#include "verify/sizes.h"

namespace kconv {
namespace {

constexpr std::string_view kManifestEnding = ".kconv";

bool has_record(FileSystem& files, const std::string& manifest) {
  return files.status(manifest) || files.status(journal_path_for(manifest));
}

// People name a split, the expert folder or the manifest as readily as the artifact itself.
std::string artifact_meant(FileSystem& files, const std::string& typed) {
  std::string path = named_path(typed);
  if (has_record(files, manifest_path_for(path))) return path;
  if (const std::string target = files.follow_links(path);
      has_record(files, manifest_path_for(target))) {
    return target;
  }
  if (path.ends_with(kManifestEnding)) return path.substr(0, path.size() - kManifestEnding.size());
  if (const std::optional<SplitName> split = SplitName::parse(path)) {
    const bool had_ending = !has_record(files, manifest_path_for(split->prefix));
    return had_ending ? split->whole() : split->prefix;
  }
  const std::string store = named_path(parent_path(path));
  const bool is_part = file_name(path) == kExpertFolder || file_name(path) == kIndexName;
  return is_part && has_record(files, manifest_path_for(store)) ? store : path;
}

Verdict check_geometry(FileSystem& files, const std::string& typed, const ExpertGeometry& geometry,
                       const VerifyOptions& options) {
  if (options.checksums) {
    fail_usage(
        "{}: a geometry gives sizes but no checksums; leave out --preset and --config to use the "
        "manifest",
        typed);
  }
  if (!files.status(typed).value_or(FileStatus{}).is_directory) {
    fail_input("{}: is not a folder; name the folder that holds the expert files", typed);
  }
  const std::string inner = join_path(typed, kExpertFolder);
  std::vector<ManifestFile> expected;
  expected.reserve(size_t{geometry.end_layer - geometry.first_layer} * geometry.experts_per_layer);
  for (uint32_t layer = geometry.first_layer; layer < geometry.end_layer; ++layer) {
    for (uint32_t expert = 0; expert < geometry.experts_per_layer; ++expert) {
      expected.push_back({expert_file_name(layer, expert), geometry.file_bytes, false});
    }
  }
  Verdict verdict{.basis = "geometry"};
  check_sizes(files, files.status(inner) ? inner : typed, expected, true, options, verdict);
  return verdict;
}

// A file that was named, or that a loader would find under the artifact's name, but is not listed.
void report_if_unlisted(FileSystem& files, const std::string& path, const ManifestHead& head,
                        Verdict& verdict) {
  const std::string name = file_name(files.follow_links(path));
  const bool is_listed = std::ranges::any_of(head.files, [&](const ManifestFile& file) {
    return file.path == name || file.path == file_name(path);
  });
  if (!is_listed && files.status(path)) {
    verdict.problems.push_back(
        {ProblemKind::kStray, path, path + ": is not part of this artifact"});
  }
}

Verdict check_manifest(FileSystem& files, const std::string& typed, const std::string& artifact,
                       const std::string& manifest_path, const VerifyOptions& options) {
  Verdict verdict{.basis = "manifest"};
  // While a job is under way the manifest, if there is one, is of what came before.
  const std::string journal = journal_path_for(manifest_path);
  if (files.status(journal).value_or(FileStatus{}).size_bytes != 0) {
    verdict.problems.push_back({ProblemKind::kUnfinished, artifact,
                                fmt::format("{}: is unfinished, as {} shows; run the command that "
                                            "began it again, or delete that journal to abandon it",
                                            artifact, journal)});
    return verdict;
  }
  ManifestReader manifest(files, manifest_path);
  ManifestHead head = manifest.head();
  head.follow_rename(artifact);
  const std::string root = head.is_folder ? artifact : parent_path(artifact);
  const std::vector<bool> passed =
      check_sizes(files, root, head.files, head.is_folder, options, verdict);
  if (!head.is_folder) {
    report_if_unlisted(files, artifact, head, verdict);
    if (SplitName::parse(typed)) report_if_unlisted(files, typed, head, verdict);
  }
  if (head.files.size() < head.planned_files) {
    verdict.problems.push_back(
        {ProblemKind::kUnfinished, artifact,
         fmt::format("{}: has only {} of its {} files; extract the other layers and experts",
                     artifact, head.files.size(), head.planned_files)});
  }
  if (options.checksums) check_checksums(files, root, head, manifest, passed, options, verdict);
  return verdict;
}

// Both readers check every offset and size as they open a model.
Verdict check_headers(FileSystem& files, const std::string& typed, const std::string& manifest_path,
                      const VerifyOptions& options) {
  const ModelLocation location = locate_model(files, typed);
  if (options.checksums) {
    fail_input(
        "{}: is missing, and holds the checksums; copy it from where the artifact was made, or "
        "name it with --manifest",
        manifest_path);
  }
  const auto holds = [&](std::string_view name) {
    return files.status(join_path(location.path, name)).has_value();
  };
  if (files.status(location.path).value_or(FileStatus{}).is_directory && !holds(kIndexName) &&
      !holds(kSingleShardName) && !holds(kConfigName)) {
    fail_usage(
        "{}: has no manifest and is not a checkpoint; for a folder of experts, add --preset or "
        "--config",
        typed);
  }
  if (!location.is_gguf && files.status(location.path).value_or(FileStatus{}).is_regular &&
      !location.path.ends_with(".safetensors") && !location.path.ends_with(".json")) {
    fail_usage("{}: is not a GGUF or a checkpoint; name the artifact that it belongs to", typed);
  }
  Verdict verdict{.basis = "headers"};
  verdict.notes.push_back(fmt::format("there is no manifest at {}", manifest_path));
  const auto count = [&](const InputFiles& inputs) {
    verdict.file_count = inputs.size();
    for (const auto& input : inputs) verdict.size_bytes += input->status.size_bytes;
  };
  try {
    if (location.is_gguf) {
      count(read_gguf(files, location.path).inputs);
    } else {
      count(Checkpoint(files, location.path).inputs());
    }
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
    verdict.problems.push_back({ProblemKind::kMalformed, location.path, error.what()});
  }
  return verdict;
}

}  // namespace

std::string_view name_of(ProblemKind kind) {
  static constexpr std::array<std::string_view, 6> kNames{
      "missing", "wrong_size", "stray", "bad_checksum", "malformed", "unfinished"};
  return kNames.at(static_cast<size_t>(kind));
}

Verdict verify_artifact(FileSystem& files, const std::string& typed, const VerifyOptions& options) {
  if (options.geometry) return check_geometry(files, typed, *options.geometry, options);
  const std::string artifact = artifact_meant(files, typed);
  const std::string manifest =
      options.manifest.empty() ? manifest_path_for(artifact) : options.manifest;
  if (has_record(files, manifest)) return check_manifest(files, typed, artifact, manifest, options);
  if (!options.manifest.empty()) fail_input("{}: no such manifest; check the path", manifest);
  return check_headers(files, typed, manifest, options);
}

}  // namespace kconv
