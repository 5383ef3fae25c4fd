#include "verify/download.h"

#include <algorithm>
#include <array>
#include <set>

#include "convert/executor/source_buffer.h"
#include "convert/executor/source_check.h"
#include "convert/executor/zero_report.h"
#include "convert/text.h"
#include "formats/checkpoint.h"
#include "formats/download_gaps.h"
#include "formats/gguf.h"
#include "formats/io/path.h"
#include "formats/limits.h"
#include "quant/error.h"
#include "verify/checksums.h"
#include "verify/sizes.h"

namespace kconv {
namespace {

constexpr auto kWeightEndings = std::to_array<std::string_view>(
    {".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".npz", ".onnx"});
// Starts of the names of what transformers' Trainer saves beside the weights, with such endings.
constexpr auto kTrainerFiles = std::to_array<std::string_view>(
    {"training_args.", "optimizer.", "scheduler.", "scaler.", "rng_state"});
// Pickles count only in a folder that has no safetensors to load.
constexpr auto kIndexesByEnding = std::to_array<std::pair<std::string_view, std::string_view>>(
    {{".safetensors", kIndexName}, {".bin", "pytorch_model.bin.index.json"}});

bool is_weight_file(const std::string& path) {
  const std::string name = file_name(path);
  return std::ranges::any_of(kWeightEndings,
                             [&](std::string_view ending) { return name.ends_with(ending); }) &&
         std::ranges::none_of(kTrainerFiles,
                              [&](std::string_view start) { return name.starts_with(start); });
}

// False if `name` is not a split's.
bool add_splits(std::string_view name, std::set<std::string>& names) {
  std::optional<SplitName> split = SplitName::parse(name);
  if (!split || names.contains(split->path())) return split.has_value();
  for (split->number = 1; split->number <= split->count; ++split->number) {
    names.insert(split->path());
  }
  return true;
}

bool is_index_name(std::string_view name) {
  return contains(name, ".index.") && name.ends_with(".json");
}

// A shard's name gives their count or, beside a config, a layer or a first number.
bool is_shard_name(std::string_view name, bool has_config) {
  const std::string_view stem = name.substr(0, name.rfind('.'));
  const size_t of = stem.rfind("-of-");
  if (of != std::string_view::npos && stem.find_first_of("0123456789", of) == of + 4) return true;
  return has_config &&
         (stem.starts_with("layers-") || stem.ends_with("-00000") || stem.ends_with("-00001"));
}

std::set<std::string> shards_listed_in(FileSystem& files, const std::string& index) {
  std::set<std::string> names;
  if (!files.status(index)) return names;
  try {
    Json::parse_members(read_within(kJsonFileLimit, *files.open(index, Access::kRead), index),
                        index, "weight_map", [&](std::string_view, const Json& shard) {
                          if (stays_inside(shard.text())) names.insert(shard.text());
                        });
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;  // its own hash will show that
  }
  return names;
}

// Only a recent client's list of the published files gives sizes.
bool has_full_list(const Download& download) {
  return std::ranges::any_of(download.files,
                             [](const auto& file) { return file.second.size_bytes.has_value(); });
}

// Some sets of shards are published with no index.
void add_index_or_series(const Download& download, const std::string& shard,
                         std::string_view ending, std::string_view index,
                         std::set<std::string>& names) {
  if (!has_full_list(download) || download.find(index) != nullptr) {
    names.emplace(index);
    return;
  }
  const std::string series = shard.substr(0, shard.find_first_of("0123456789"));
  for (const auto& [name, published] : download.files) {
    if (name.starts_with(series) && name.ends_with(ending) && is_shard_name(name, true)) {
      names.insert(name);
    }
  }
}

// The client fetches the index after the shards, so a download that was stopped lacks it.
void add_lacking_index(FileSystem& files, const std::string& folder, const Download& download,
                       std::set<std::string>& needed) {
  const std::vector<std::string> names = sorted_names(files, folder);
  const auto has = [&](std::string_view name) { return std::ranges::count(names, name) != 0; };
  if (has(kSingleShardName)) return;
  const bool has_config = has(kConfigName);
  for (const auto& [ending, index] : kIndexesByEnding) {
    if (has(index)) return;
    std::set<std::string> listed;
    for (const std::string& name : names) {
      if (!is_index_name(name) || !contains(name, ending)) continue;
      listed.merge(shards_listed_in(files, join_path(folder, name)));
    }
    for (const std::string& name : names) {
      if (!name.ends_with(ending) || !is_shard_name(name, has_config)) continue;
      // Another set's index, such as Mistral's own, does not stand in for the model's.
      if (listed.empty() || (name.starts_with("model-") && !listed.contains(name))) {
        add_index_or_series(download, name, ending, index, needed);
        return;
      }
    }
    if (!listed.empty()) return;
  }
}

// Another set of shards, such as a variant's, may be left out, but not in part.
void add_begun_shards(FileSystem& files, const std::string& folder, const std::string& index,
                      std::set<std::string>& names) {
  std::set<std::string> shards;
  for (const std::string& shard : shards_listed_in(files, join_path(folder, index))) {
    shards.insert(index.substr(0, index.rfind('/') + 1) + shard);
  }
  const auto has_arrived = [&](const std::string& name) {
    return files.status(join_path(folder, name)).has_value();
  };
  if (std::ranges::any_of(shards, has_arrived)) names.merge(shards);
}

// A GGUF needs none of the checkpoint's files that its repository may also have.
bool holds_only_ggufs(FileSystem& files, const std::string& folder, const Download& download) {
  const auto has_arrived = [&](std::string_view ending) {
    return std::ranges::any_of(download.files, [&](const auto& file) {
      return file.first.ends_with(ending) && files.status(join_path(folder, file.first));
    });
  };
  return has_arrived(".gguf") && !has_arrived(".safetensors") &&
         !files.status(join_path(folder, kConfigName));
}

// The files without which the model does not load. Any other may have been left out on purpose.
std::set<std::string> needed_names(FileSystem& files, const std::string& path,
                                   const Download& download) {
  std::set<std::string> names;
  if (add_splits(file_name(path), names)) return names;
  const bool names_folder = is_folder(files, path);
  if (!names_folder) names.insert(file_name(path));
  if (names_folder) add_lacking_index(files, path, download, names);
  for (const auto& [name, published] : download.files) {
    if (!names_folder || !files.status(join_path(path, name))) continue;
    add_splits(name, names);
    if (is_index_name(name) && name != kIndexName) add_begun_shards(files, path, name, names);
  }
  const bool is_checkpoint = names_folder && !holds_only_ggufs(files, path, download);
  for (const std::string_view name : {kConfigName, kSingleShardName, kIndexName}) {
    if (is_checkpoint && download.find(name) != nullptr) names.emplace(name);
  }
  for (const std::string_view name : {kSingleShardName, kAdapterName}) {
    if (names_folder && files.status(join_path(path, name))) names.emplace(name);
  }
  // Saving a model as one file over a sharded one leaves the index, and it gets published too.
  if (names_folder && names.contains(std::string(kSingleShardName))) {
    add_begun_shards(files, path, std::string(kIndexName), names);
    return names;
  }
  const std::string index = names_folder ? join_path(path, kIndexName) : path;
  if (index.ends_with(".json")) names.merge(shards_listed_in(files, index));
  return names;
}

struct Candidate {
  std::string path;
  const PublishedFile* published;
  std::optional<Problem> problem;
  std::string name;  // within its download
};

void check_hashes(FileSystem& files, std::span<Candidate> candidates, uint64_t total_bytes,
                  const VerifyOptions& options) {
  std::vector<std::unique_ptr<StreamBuffer>> buffers(checking_lanes(options));
  std::atomic<uint64_t> done_bytes = 0;
  const auto advance = [&](uint64_t bytes) {
    done_bytes += bytes;
    options.supervision.check();
  };
  const auto check = [&](size_t lane, size_t i) {
    Candidate& one = candidates[i];
    if (one.problem) return;
    if (!buffers[lane]) buffers[lane] = std::make_unique<StreamBuffer>(8 * kMiB);
    if (has_published_hash(*files.open(one.path, Access::kRead), *one.published, *buffers[lane],
                           advance)) {
      return;
    }
    one.problem = problem_with(ProblemKind::kBadChecksum, one.path,
                               "does not have the hash that it was published with");
  };
  run_lanes(buffers.size(), candidates.size(), options.supervision, check,
            [&] { options.supervision.report({"checking", done_bytes, total_bytes}); });
}

// They may be the user's own, but a loader may read them.
void warn_of_unrecorded(FileSystem& files, const std::string& folder,
                        const std::set<std::string>& known, Verdict& verdict) {
  std::vector<std::string> others = sorted_names(files, folder);
  std::erase_if(others, [&](const std::string& name) {
    return name.starts_with('.') || known.contains(name) ||
           is_folder(files, join_path(folder, name));
  });
  if (others.empty()) return;
  verdict.warnings.push_back(fmt::format(
      "{}: {} no record of a download, and went unchecked", join_path(folder, others.front()),
      others.size() == 1 ? "has" : fmt::format("and {} more files have", others.size() - 1)));
}

// A whole model of an earlier revision may have been kept on purpose. Adds any files that are
// problems to `bad`, and passes over those that are there already.
void report_outdated(FileSystem& files, const std::string& folder, const Download& download,
                     const std::set<std::string>& needed, std::vector<std::string>& bad,
                     Verdict& verdict) {
  std::vector<std::string> names;
  for (const auto& [name, delivery] : download.fetched) {
    if ((needed.contains(name) || is_missed(files, folder, name)) &&
        files.status(join_path(folder, name))) {
      names.push_back(name);
    }
  }
  for (const std::string& name : left_behind(download, names)) {
    if (std::ranges::count(bad, name) != 0) continue;
    verdict.problems.push_back(problem_with(ProblemKind::kMixed, join_path(folder, name),
                                            why_left_behind(download, name)));
    if (download.outdated.contains(name)) bad.push_back(name);
  }
  std::erase_if(names, [&](const std::string& name) {
    return !download.outdated.contains(name) || std::ranges::count(bad, name) != 0;
  });
  if (names.empty()) return;
  verdict.warnings.push_back(
      fmt::format("{}: is from an earlier revision than other files here; update it with {}",
                  join_path(folder, names.front()), download.command_for(names)));
}

// The client keeps part of a file under a name with its hash, and may leave that behind.
std::optional<std::string> stopped_transfer(FileSystem& files, const std::string& folder,
                                            const Download& download) {
  if (download.cache.empty() && download.records.empty()) return std::nullopt;
  const std::string place = download.cache.empty()
                                ? fmt::format("{}/download/{}", download.records, download.prefix)
                                : join_path(parent_path(parent_path(download.root)), "blobs");
  if (!is_folder(files, place)) return std::nullopt;
  for (const std::string& name : files_below(files, place)) {
    if (!name.ends_with(".incomplete")) continue;
    const auto file = std::ranges::find_if(
        download.files, [&](const auto& one) { return contains(name, one.second.hash); });
    if (file == download.files.end() ? !has_full_list(download)
                                     : !files.status(join_path(folder, file->first))) {
      return join_path(place, name);
    }
  }
  return std::nullopt;
}

// Beside weights that load, the file may have been given up on purpose.
void report_stopped_transfer(FileSystem& files, const std::string& folder, const Download& download,
                             Verdict& verdict) {
  const std::optional<std::string> part = stopped_transfer(files, folder, download);
  if (!part) return;
  const auto is_entry = [](const std::string& name) {
    return name == kSingleShardName || name == "pytorch_model.bin" || is_index_name(name) ||
           name.ends_with(".gguf");
  };
  Problem problem = problem_with(
      ProblemKind::kUnfinished, *part,
      "is left from a download that stopped; finish the download, or delete that file");
  if (files.status(join_path(folder, kConfigName)) &&
      std::ranges::none_of(sorted_names(files, folder), is_entry)) {
    verdict.problems.push_back(std::move(problem));
  } else {
    verdict.warnings.push_back(std::move(problem.message));
  }
}

}  // namespace

std::optional<Verdict> check_download(FileSystem& files, const ModelLocation& location,
                                      const VerifyOptions& options) {
  const bool names_folder = is_folder(files, location.path);
  const std::string folder = names_folder ? location.path : parent_path(location.path);
  const Download download(files, folder);
  const std::set<std::string> needed = needed_names(files, location.path, download);
  std::set<std::string> names = needed;
  for (const auto& [name, published] : download.files) {
    if (names_folder) names.insert(name);
  }
  // A link has the record of the file that it leads to.
  Downloads others(files);
  const auto record_of = [&](const std::string& name) {
    const Downloads::Record own{&download, name, download.find(name)};
    return own.published != nullptr ? own : others.find(join_path(folder, name)).value_or(own);
  };
  if (names_folder) {
    for (const std::string& name : sorted_names(files, folder)) {
      if (record_of(name).published != nullptr) names.insert(name);
    }
  }

  Verdict verdict{.basis = "download", .has_read_contents = true};
  std::vector<Candidate> candidates;
  std::vector<std::string> bad;
  for (const std::string& name : names) {
    const std::string path = join_path(folder, name);
    const std::optional<FileStatus> status = files.status(path);
    const PublishedFile* published = record_of(name).published;
    if (!status) {
      const bool matters =
          is_missed(files, folder, name) && !holds_only_ggufs(files, folder, download);
      if (needed.contains(name) || (matters && is_unfetched(download, name))) {
        candidates.push_back({path, published, size_problem(path, FolderSizes::kAbsent, 0), name});
      } else if (matters) {
        verdict.warnings.push_back(absence_warning(path, download, name));
      }
    } else if (published == nullptr) {
      verdict.problems.push_back(problem_with(
          ProblemKind::kUnchecked, path,
          "has no record of its download, and so no hash to be checked by; download it again"));
      bad.push_back(name);
    } else {
      candidates.push_back({path, published, std::nullopt, name});
      ++verdict.file_count;
      verdict.size_bytes += status->size_bytes;
      const uint64_t expected = published->size_bytes.value_or(status->size_bytes);
      if (expected != status->size_bytes) {
        candidates.back().problem = size_problem(path, status->size_bytes, expected);
      }
    }
  }
  if (std::ranges::none_of(candidates, &Candidate::published)) return std::nullopt;

  check_hashes(files, candidates, verdict.size_bytes, options);
  if (names_folder) {
    warn_of_unrecorded(files, folder, names, verdict);
    std::ranges::move(addition_warnings(folder, download), std::back_inserter(verdict.warnings));
  }
  for (const Candidate& one : candidates) {
    if (!one.problem) continue;
    verdict.problems.push_back(*one.problem);
    bad.push_back(one.name);
  }
  if (names_folder && verdict.problems.empty() &&
      std::ranges::none_of(candidates, is_weight_file, &Candidate::name)) {
    verdict.problems.push_back(problem_with(ProblemKind::kMissing, folder,
                                            "has no downloaded weights; finish the download"));
  }
  for (const std::string& name : download.stopped) {
    if (!names_folder || std::ranges::count(bad, name) != 0) continue;
    verdict.problems.push_back(
        problem_with(ProblemKind::kUnfinished, join_path(folder, name), kStoppedTransfer));
    bad.push_back(name);
  }
  if (names_folder && verdict.problems.empty()) {
    report_stopped_transfer(files, folder, download, verdict);
  }
  if (names_folder || needed.size() > 1) {
    report_outdated(files, folder, download, needed, bad, verdict);
  }
  std::vector<Downloads::Record> records;
  for (const std::string& name : bad) records.push_back(record_of(name));
  verdict.download_command = command_to_fetch(records);
  return verdict;
}

SourceShards::SourceShards(FileSystem& files, PlanSource source, const VerifyOptions& options,
                           Verdict& verdict)
    : files_(files),
      source_(std::move(source)),
      hashes_(files, source_),
      options_(options),
      verdict_(verdict) {
  // A split with only keys is there to be edited.
  for (const uint32_t input : hashes_.edited_files()) checked_.insert(input);
  for (std::string& warning : source_warnings(files, source_, hashes_)) {
    verdict_.warnings.push_back(std::move(warning));
  }
  if (const std::optional<std::string>& complaint = hashes_.unfinished()) {
    verdict_.problems.push_back({ProblemKind::kUnfinished, source_.folder(), *complaint});
  }
}

void SourceShards::check(const std::set<uint32_t>& shards) {
  std::vector<Candidate> candidates;
  std::vector<uint32_t> numbers;
  uint64_t total_bytes = 0;
  std::vector<const InputFile*> unpublished;
  for (const InputFile* shard : source_.bulk_inputs()) {
    if (shard->status.is_consumed || !shards.contains(shard->index) ||
        !checked_.insert(shard->index).second) {
      continue;
    }
    const PublishedFile* published = hashes_.published(shard->index);
    if (published == nullptr) {
      unpublished.push_back(shard);
      continue;
    }
    candidates.push_back({shard->path, published});
    numbers.push_back(shard->index);
    total_bytes += shard->status.size_bytes;
  }
  if (!unpublished.empty()) check_by_manifest(unpublished);
  if (candidates.empty()) return;
  check_hashes(files_, candidates, total_bytes, options_);
  for (size_t i = 0; i < candidates.size(); ++i) {
    const std::optional<Problem>& problem = candidates[i].problem;
    if (!problem) continue;
    verdict_.problems.push_back(*problem);
    damaged_.push_back(numbers[i]);
  }
  if (!damaged_.empty()) verdict_.download_command = hashes_.command_for(damaged_);
}

void SourceShards::check_by_manifest(std::span<const InputFile* const> shards) {
  find_own_damage(
      files_, source_, shards, checking_lanes(options_), options_.supervision,
      [&](const SourceManifest& manifest, const ManifestPiece& piece) {
        const InputFile& shard = *manifest.listed[piece.file];
        if (!manifest.holds_weights(piece) || !changed_.insert(shard.index).second) return;
        const std::string cause =
            "has a wrong checksum; repair the source, or if it was edited on purpose delete " +
            manifest.path;
        verdict_.problems.push_back(
            piece.type.empty()
                ? problem_with(ProblemKind::kBadChecksum, shard.path, cause)
                : tensor_problem(ProblemKind::kBadChecksum, shard.path, piece.tensor, cause));
      });
}

void SourceShards::check_all() {
  std::set<uint32_t> all;
  for (const InputFile* shard : source_.bulk_inputs()) all.insert(shard->index);
  check(all);
}

void SourceShards::warn_of_zeros() {
  if (!are_checked_first()) return;
  std::ranges::move(find_zeros([](const Extent&) { return true; }),
                    std::back_inserter(verdict_.warnings));
}

std::vector<std::string> SourceShards::zeros_around(std::span<const Extent> reads) const {
  std::set<std::pair<uint32_t, uint64_t>> starts;
  for (const Extent& read : reads) {
    starts.emplace(read.input->index, read.input->place_bytes + read.offset_bytes);
  }
  return find_zeros([&](const Extent& data) {
    const auto next = starts.lower_bound({data.input->index, data.offset_bytes});
    return next != starts.end() && *next < std::pair(data.input->index, data.end_bytes());
  });
}

std::vector<std::string> SourceShards::find_zeros(
    const std::function<bool(const Extent&)>& is_wanted) const {
  constexpr uint64_t kStepBytes = 8 * kMiB;
  std::vector<Extent> tensors;
  uint64_t total_bytes = 0;
  source_.for_each_tensor(
      [&](const std::string&, std::string_view, const Shape&, const Extent& data) {
        if (!is_wanted(data) || hashes_.published(data.input->index) != nullptr ||
            data.input->status.is_consumed ||
            (source_.checkpoint != nullptr && !source_.checkpoint->has_data(data))) {
          return;
        }
        tensors.push_back(data);
        total_bytes += data.size_bytes;
      });
  SourceBuffer buffer(2 * kStepBytes);
  ZeroRanges zeros;
  std::atomic<uint64_t> done_bytes = 0;
  const auto scan = [&](size_t /*lane*/, size_t i) {
    for (Extent part = tensors[i]; part.offset_bytes < tensors[i].end_bytes();
         part.offset_bytes += kStepBytes) {
      part.size_bytes = std::min(kStepBytes, tensors[i].end_bytes() - part.offset_bytes);
      buffer.load({part});
      zeros.scan(part.input->index, part.offset_bytes, buffer.view(part));
      done_bytes += part.size_bytes;
      options_.supervision.check();
    }
  };
  run_lanes(1, tensors.size(), options_.supervision, scan,
            [&] { options_.supervision.report({"checking", done_bytes, total_bytes}); });
  std::vector<std::string> messages;
  for (ZeroFinding& finding : suspect_zeros(source_, zeros.take())) {
    messages.push_back(std::move(finding.message));
  }
  return messages;
}

bool SourceShards::has_damage_in(std::span<const Extent> reads) const {
  return std::ranges::any_of(reads, [&](const Extent& read) {
    return std::ranges::count(damaged_, read.input->index) != 0 ||
           changed_.contains(read.input->index);
  });
}

}  // namespace kconv
