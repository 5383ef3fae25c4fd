// Decides what an artifact is to be compared with.
#include "verify/verify.h"

#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include "convert/executor/zero_report.h"
#include "formats/checkpoint.h"
#include "formats/download.h"
#include "formats/gguf.h"
#include "formats/io/path.h"
#include "formats/journal.h"
#include "formats/model_location.h"
#include "formats/remains.h"
#include "quant/error.h"
#include "verify/checksums.h"
#include "verify/download.h"
#include "verify/foreign.h"
#include "verify/sizes.h"
#include "verify/source.h"
#include "verify/store.h"

namespace kconv {
namespace {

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
    return artifact_of_splits(files, split->prefix);
  }
  if (path.ends_with(".gguf") && !files.status(path)) {
    return artifact_of_splits(files, SplitName::of(path, 1, 1).prefix);
  }
  const std::string store = named_path(parent_path(path));
  if (const std::string prefix = path.substr(0, path.rfind('.'));
      path.ends_with(".bin") && has_record(files, manifest_path_for(prefix))) {
    return prefix;
  }
  const std::string name = file_name(path);
  const bool is_part = name == kExpertFolder || name == kIndexName || name == kSpineName ||
                       name.starts_with(kIndexerPrefix);
  return is_part && has_record(files, manifest_path_for(store)) ? store : path;
}

bool is_unlisted_file(FileSystem& files, const std::string& path, const ManifestHead& head) {
  const std::string name = file_name(files.follow_links(path));
  const bool is_listed = std::ranges::any_of(head.files, [&](const ManifestFile& file) {
    return file.path == name || file.path == file_name(path);
  });
  return !head.is_folder && !is_listed && files.status(path) && !is_folder(files, path);
}

// Another tool's splits of an artifact, or its merge of them, can have the artifact's name.
bool names_other_gguf(FileSystem& files, const std::string& typed, const std::string& artifact,
                      const std::string& manifest) {
  if (!typed.ends_with(".gguf")) return false;
  ManifestHead head = ManifestReader(files, manifest).head();
  head.follow_rename(artifact);
  return is_unlisted_file(files, typed, head);
}

Verdict check_manifest(FileSystem& files, const std::string& typed, const std::string& artifact,
                       const std::string& manifest_path, const VerifyOptions& options) {
  Verdict verdict{.basis = "manifest"};
  ManifestReader manifest(files, manifest_path);
  ManifestHead head = manifest.head();
  if (!head.is_folder && is_folder(files, artifact) && !SplitName::parse(typed)) {
    fail_input(
        "{}: is a folder, but {} describes other files; name one of those, or rename the folder to "
        "check it",
        artifact, manifest_path);
  }
  head.follow_rename(artifact);
  const std::string root = head.is_folder ? artifact : parent_path(artifact);
  const std::vector<bool> passed =
      check_sizes(files, root, head.files, std::vector(head.files.size(), true), head.is_folder,
                  options, verdict);
  if (const std::string& named = SplitName::parse(typed) ? typed : artifact;
      is_unlisted_file(files, named, head)) {
    verdict.problems.push_back(problem_with(
        ProblemKind::kStray, named,
        "is not part of this artifact; if another tool wrote it, check it with --source"));
  }
  if (options.checksums) check_checksums(files, root, head, manifest, passed, options, verdict);
  verdict.warnings = recorded_zeros(files, manifest_path);
  return verdict;
}

// Both readers check every offset and size as they open a model.
Verdict check_headers(FileSystem& files, const std::string& typed, const std::string& manifest_path,
                      const VerifyOptions& options) {
  const ModelLocation location = locate_model(files, typed);
  if (options.checksums) {
    if (std::optional<Verdict> verdict = check_download(files, location, options)) return *verdict;
    fail_input(
        "{}: is missing, and no download has left hashes either; copy it from where the artifact "
        "was made, name it with --manifest, or use --source in place of --checksums",
        manifest_path);
  }
  const auto holds = [&](std::string_view name) {
    return files.status(join_path(location.path, name)).has_value();
  };
  if (is_folder(files, location.path) && !holds(kIndexName) && !holds(kSingleShardName) &&
      !holds(kConfigName)) {
    fail_input(
        "{}: has no manifest and is not a checkpoint; for a folder of experts, add --preset or "
        "--config",
        typed);
  }
  if (!location.is_gguf && files.status(location.path).value_or(FileStatus{}).is_regular &&
      !location.path.ends_with(".safetensors") &&
      file_name(location.path).find(".index.") == std::string::npos) {
    fail_input("{}: is not a GGUF or a checkpoint; name the artifact that it belongs to", typed);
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

void withhold_table(VerifyOptions& options, Verdict& verdict) {
  if (verdict.problems.empty() || options.new_crc_table.empty()) return;
  verdict.notes.push_back(std::exchange(options.new_crc_table, "") +
                          " was not written, because of the problems");
}

// A store that was downloaded without its manifest has its download's hashes.
Verdict check_store(FileSystem& files, std::string artifact, const StoreParts& parts,
                    VerifyOptions options) {
  const auto is_recorded = [](const StorePart& part) { return !part.manifest.empty(); };
  std::optional<Verdict> hashed;
  // A new table must not vouch for what fails those.
  if ((!options.new_crc_table.empty() || (options.checksums && !options.needs_experts())) &&
      std::ranges::none_of(parts.all(), is_recorded)) {
    if (is_folder(files, artifact)) {
      hashed = check_download(files, {.path = artifact}, options);
    } else if (Downloads(files).find(artifact)) {
      artifact = parent_path(artifact);
      hashed = check_download(files, {.path = artifact}, options);
    }
  }
  if (!hashed) return verify_store(files, parts, options);
  withhold_table(options, *hashed);
  const bool needs_all = std::exchange(options.checksums, false);
  const Verdict sizes = verify_store(files, parts, options);
  hashed->problems.insert(hashed->problems.end(), sizes.problems.begin(), sizes.problems.end());
  hashed->warnings.insert(hashed->warnings.end(), sizes.warnings.begin(), sizes.warnings.end());
  hashed->notes.insert(hashed->notes.end(), sizes.notes.begin(), sizes.notes.end());
  if (!needs_all) return *hashed;
  for (const StorePart& home : parts.homes) {
    const Download download(files, home.path);
    const bool is_inside = stays_inside(relative_path(home.path, artifact));
    if (std::ranges::any_of(sorted_names(files, home.path), [&](const std::string& name) {
          return !is_inside || download.find(name) == nullptr;
        })) {
      hashed->problems.push_back(problem_with(
          ProblemKind::kUnchecked, home.path,
          "has files that are not of this download; compare them with --crc-table or --source"));
    }
  }
  return *hashed;
}

// Sizes and structure are judged last, so that they show what a repair has left.
Verdict with_source(VerifyOptions options, Verdict compared,
                    const std::function<Verdict(const VerifyOptions&)>& check_rest) {
  options.source.clear();
  options.checksums = options.sample != 0 ? options.checksums : compared.lacks_source;
  withhold_table(options, compared);
  const Verdict rest = check_rest(options);
  compared.basis = "source";
  compared.has_read_contents = true;
  compared.file_count = rest.file_count;
  compared.size_bytes = rest.size_bytes;
  compared.problems.insert(compared.problems.begin(), rest.problems.begin(), rest.problems.end());
  compared.warnings.insert(compared.warnings.end(), rest.warnings.begin(), rest.warnings.end());
  if (compared.download_command.empty()) compared.download_command = rest.download_command;
  return compared;
}

// Only a job that has given nothing up can be abandoned.
std::string_view advice_about_journal(FileSystem& files, const std::string& artifact,
                                      const std::string& manifest) {
  if (read_consumer(files, remains_folder_for(files, artifact, manifest))) {
    return "and keep that journal, since --consume-source has deleted some of the source";
  }
  return unfinished_head(files, manifest).value_or(JournalHead{}).is_in_place
             ? "since old and new files are mixed until then"
             : "or delete that journal to abandon it";
}

Problem unfinished_job(FileSystem& files, const std::string& artifact,
                       const std::string& manifest) {
  return problem_with(
      ProblemKind::kUnfinished, artifact,
      fmt::format("is unfinished, as {} shows; run the command that began it again, {}",
                  journal_path_for(manifest), advice_about_journal(files, artifact, manifest)));
}

}  // namespace

std::string_view name_of(ProblemKind kind) {
  static constexpr std::array<std::string_view, 12> kNames{
      "missing", "wrong_size", "stray",   "bad_checksum", "malformed",   "unfinished",
      "mixed",   "unlisted",   "differs", "other_source", "large_error", "unchecked"};
  return kNames.at(static_cast<size_t>(kind));
}

Problem problem_with(ProblemKind kind, const std::string& path, std::string_view cause) {
  return {kind, path, fmt::format("{}: {}", path, cause)};
}

Problem tensor_problem(ProblemKind kind, const std::string& path, std::string_view tensor,
                       std::string_view cause) {
  Problem problem = problem_with(kind, path, fmt::format("tensor \"{}\" {}", tensor, cause));
  problem.tensor = tensor;
  return problem;
}

Problem key_problem(ProblemKind kind, const std::string& path, std::string_view key,
                    std::string_view cause) {
  Problem problem = problem_with(kind, path, fmt::format("key \"{}\" {}", key, cause));
  problem.key = key;
  return problem;
}

Problem missing_tensor(const std::string& path, std::string_view tensor) {
  return tensor_problem(ProblemKind::kMissing, path, tensor, "is in the source, but not here");
}

Problem stray_tensor(const std::string& path, std::string_view tensor) {
  return tensor_problem(ProblemKind::kStray, path, tensor, "is here, but not in the source");
}

Verdict verify_artifact(FileSystem& files, const std::string& typed, const VerifyOptions& options) {
  const std::string artifact = options.geometry ? typed : artifact_meant(files, typed);
  const std::string manifest =
      options.manifest.empty() ? manifest_path_for(artifact) : options.manifest;
  if (!options.manifest.empty() && !has_record(files, manifest)) {
    fail_input("{}: no such manifest; check the path", manifest);
  }
  // While a job is under way the manifest, if there is one, is of what came before.
  if (is_unfinished(files, manifest)) {
    return {.basis = "manifest", .problems = {unfinished_job(files, artifact, manifest)}};
  }
  if (const std::vector<Part> begun = journalled_parts(files, manifest);
      !begun.empty() && !files.status(manifest)) {
    return {.basis = "manifest",
            .problems = {problem_with(ProblemKind::kUnfinished, artifact,
                                      fmt::format("has {} of its {} parts begun; once they have "
                                                  "ended, run their command without --part",
                                                  begun.size(), begun.front().count))}};
  }
  const std::optional<StoreParts> parts = find_store_parts(files, artifact, options);
  for (const StorePart& part : parts ? parts->all() : std::vector<StorePart>()) {
    if (part.manifest.empty() || !is_unfinished(files, part.manifest)) continue;
    return {.basis = "manifest", .problems = {unfinished_job(files, part.path, part.manifest)}};
  }
  if (!options.source.empty()) {
    const bool is_recorded = files.status(manifest) && !read_home_link(files, manifest);
    if (is_recorded && !parts && !options.repairs && !options.needs_experts() &&
        options.manifest.empty() && names_other_gguf(files, typed, artifact, manifest)) {
      return with_source(options, compare_foreign(files, typed, options), [&](const auto& rest) {
        return check_headers(files, typed, manifest_path_for(typed), rest);
      });
    }
    return with_source(options,
                       parts         ? compare_store(files, *parts, options)
                       : is_recorded ? compare_artifact(files, artifact, manifest, options)
                                     : compare_foreign(files, typed, options),
                       [&](const auto& rest) { return verify_artifact(files, typed, rest); });
  }
  if (parts) return check_store(files, artifact, *parts, options);
  if (options.needs_experts()) {
    fail_usage(
        "{}: is not a store, a spine or a folder of experts; leave out --experts and the CRC table",
        typed);
  }
  if (files.status(manifest) && !read_home_link(files, manifest)) {
    return check_manifest(files, typed, artifact, manifest, options);
  }
  return check_headers(files, typed, manifest, options);
}

}  // namespace kconv
