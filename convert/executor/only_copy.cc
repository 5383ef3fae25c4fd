#include "convert/executor/only_copy.h"

#include <algorithm>
#include <climits>

#include "convert/executor/needed_inputs.h"
#include "convert/layout.h"
#include "convert/version.h"
#include "formats/io/path.h"
#include "formats/remains.h"
#include "formats/store_location.h"
#include "quant/error.h"

namespace kconv {
namespace {

[[noreturn]] void refuse_only_copy(const std::string& path, const std::string& remains,
                                   std::string_view remedy) {
  fail_usage(
      "{}: is the only copy, since --consume-source has deleted its source; {}, or to give it up "
      "delete it and {}",
      path, remedy, remains);
}

// The stores that a folder of experts may belong to.
void add_stores_around(FileSystem& files, const std::string& home,
                       std::vector<std::string>& artifacts) {
  const std::string folder = files.follow_links(home);
  artifacts.push_back(parent_path(folder));
  const std::optional<std::string> owner = read_home_link(files, own_manifest_path(files, folder));
  if (owner && files.status(*owner) && starts_as_manifest(*files.open(*owner, Access::kRead))) {
    artifacts.push_back(artifact_of(files, *owner, ManifestReader(files, *owner).head()));
  } else if (const auto head = owner ? unfinished_head(files, *owner) : std::nullopt;
             head && owner && !head->artifact.empty()) {
    artifacts.push_back(join_path(parent_path(*owner), head->artifact));
  } else if (owner && owner->ends_with(kManifestEnding)) {
    artifacts.push_back(owner->substr(0, owner->size() - kManifestEnding.size()));
  }
}

// A store that was moved leaves its other folders with links that lead nowhere.
void refuse_home_of_moved_copy(FileSystem& files, const std::string& home) {
  const std::string link = own_manifest_path(files, home);
  const std::optional<std::string> owner = read_home_link(files, link);
  if (!owner || files.status(*owner) || is_unfinished(files, *owner)) return;
  if (is_link_of_consumer(files, link) && holds_experts(files, home)) {
    refuse_only_copy(home, link, "choose another folder");
  }
}

// Every other artifact that can have some of this plan's files.
std::vector<std::string> neighbours_of(FileSystem& files, const Plan& plan) {
  std::vector<std::string> artifacts{files.follow_links(parent_path(plan.artifact))};
  if (!plan.is_folder) {
    const SplitName split = SplitName::of(plan.artifact, 1, 1);
    artifacts.insert(artifacts.end(), {split.prefix, split.whole()});
  }
  for (const Home& home : plan.homes) {
    add_stores_around(files, plan.real_path(home.name), artifacts);
  }
  return artifacts;
}

// Such a file has no final name yet that would ask for --force, and its temporary would be cleared.
bool has_begun_same_file(FileSystem& files, const std::string& neighbour, const Plan& plan) {
  const std::optional<JournalHead> head = unfinished_head(files, manifest_path_for(neighbour));
  return head && std::ranges::any_of(plan.files, [&](const PlannedFile& file) {
           return std::ranges::count(head->files, file.path) != 0;
         });
}

// Without its journal, an unfinished one could never be finished.
void refuse_journal_of_only_copy(FileSystem& files, const Plan& plan, const JobOptions& options) {
  const std::string manifest =
      options.manifest.empty() ? manifest_path_for(plan.artifact) : options.manifest;
  const std::optional<JournalHead> head = unfinished_head(files, manifest);
  if (!head || head->artifact.empty()) return;
  const std::string artifact = join_path(parent_path(manifest), head->artifact);
  const std::string remains = remains_folder_for(files, artifact, manifest);
  if (!same_place(artifact, plan.artifact) && read_consumer(files, remains)) {
    refuse_only_copy(artifact, remains,
                     fmt::format("leave {} to it and name another with --manifest", manifest));
  }
}

// A run may have been stopped between its record and its first deletion.
bool has_deleted_nothing(FileSystem& files, const Plan& plan, const std::string& remains) {
  const std::vector<const InputFile*> shards = plan.source.shards();
  const std::vector<SourceStamp> saved = saved_stamps(files, remains);
  return !saved.empty() && std::ranges::all_of(saved, [&](const SourceStamp& stamp) {
    return std::ranges::any_of(shards, [&](const InputFile* shard) {
      return SourceStamp::of(*shard) == stamp && !shard->status.is_consumed &&
             files.status(shard->path);
    });
  });
}

// Its manifest shows that it was not moved either.
bool has_been_deleted(FileSystem& files, const Plan& plan, const JobOptions& options) {
  const std::string manifest =
      options.manifest.empty() ? manifest_path_for(plan.artifact) : options.manifest;
  // A store may have experts elsewhere.
  if (plan.experts || plan.source.has_consumed() || unfinished_head(files, manifest)) return false;
  const std::optional<JournalHead> head = latest_head(files, manifest);
  return head && !files.status(plan.artifact) &&
         std::ranges::none_of(head->files, [&](const std::string& name) {
           return files.status(plan.real_path(name)).has_value();
         });
}

std::string way_to_finish(FileSystem& files, const Plan& plan, const JobOptions& options,
                          const ConsumerRecord& consumer) {
  // A spine records where its experts are, so a store's plan changes with its place.
  if (plan.experts && consumer.artifact != absolute_path(plan.artifact)) {
    return fmt::format("move it back to {} and repeat that command", consumer.artifact);
  }
  std::string remedy = "repeat that command";
  if (consumer.version != this_version()) remedy += " with kconv " + consumer.version;
  if (const std::string changes = source_changes_since_begun(files, plan, options.manifest);
      !changes.empty()) {
    remedy += fmt::format(" and the source as it was ({})", changes);
  }
  if (const std::string words = options_since_dropped(files, plan, options.manifest);
      !words.empty()) {
    remedy += fmt::format(" (it had{})", words);
  }
  return remedy + ", choose another output";
}

// Without its records, any file in a folder may be the folder's own.
bool has_file_named(FileSystem& files, const std::string& artifact, const std::string& path) {
  const std::optional<JournalHead> head = latest_head(files, manifest_path_for(artifact));
  if (!head) return files.status(path).has_value();
  return std::ranges::any_of(
      head->files, [&](const std::string& name) { return file_name(name) == file_name(path); });
}

}  // namespace

bool guard_only_copy(FileSystem& files, const Plan& plan, const JobOptions& options,
                     const Hash& identity) {
  const bool overrides = options.force || plan.is_in_place;
  const std::string own = remains_folder_for(files, plan.artifact, options.manifest);
  std::optional<ConsumerRecord> consumer = read_consumer(files, own);
  if (consumer &&
      (has_deleted_nothing(files, plan, own) || has_been_deleted(files, plan, options))) {
    consumer.reset();
  }
  if (consumer && consumer->plan != identity) {
    refuse_only_copy(plan.artifact, own, way_to_finish(files, plan, options, *consumer));
  }
  if (consumer && (overrides || options.part)) {
    refuse_only_copy(plan.artifact, own, "resume it without --force, --replace-in or --part");
  }
  if (!consumer) refuse_journal_of_only_copy(files, plan, options);
  refuse_taking_neighbours_files(files, plan, options, overrides);
  return consumer.has_value();
}

void refuse_taking_neighbours_files(FileSystem& files, const Plan& plan, const JobOptions& options,
                                    bool replaces) {
  const std::string own = remains_folder_for(files, plan.artifact, options.manifest);
  for (const Home& home : plan.homes) {
    if (replaces) refuse_home_of_moved_copy(files, plan.real_path(home.name));
  }
  for (const std::string& artifact : neighbours_of(files, plan)) {
    const std::string other = remains_folder_for(files, artifact, "");
    if (!same_place(other, own) && read_consumer(files, other) &&
        (replaces || has_begun_same_file(files, artifact, plan))) {
      refuse_only_copy(
          artifact, other,
          fmt::format("choose another output than {}, which shares files with it", plan.artifact));
    }
  }
}

void refuse_if_only_copy(FileSystem& files, const std::string& path, std::string_view remedy) {
  const std::string real = files.follow_links(path);
  refuse_if_needed(files, std::array{path, real});
  const std::string name = file_name(real);
  // What it is a split, a record or a temporary of.
  const size_t start = name.starts_with(kTemporaryPrefix) ? kTemporaryPrefix.size() : 0;
  const std::string own = name.substr(start);
  const std::string folder = files.follow_links(parent_path(real));
  std::vector<std::string> artifacts{join_path(folder, own),
                                     join_path(folder, own.substr(0, own.rfind(kManifestEnding)))};
  if (const std::optional<SplitName> split = SplitName::parse(artifacts.front())) {
    artifacts.insert(artifacts.end(), {split->prefix, split->whole()});
  }
  if (const size_t at = folder.rfind(kManifestEnding);
      at != std::string::npos && remains_folder_for(files, folder.substr(0, at), "") == folder) {
    artifacts.push_back(folder.substr(0, at));
  }
  if (ExpertId::parse(name)) refuse_home_of_moved_copy(files, folder);
  const size_t first_folder = artifacts.size();
  artifacts.push_back(folder);
  add_stores_around(files, folder, artifacts);
  for (size_t i = 0; i < artifacts.size(); ++i) {
    if (file_name(manifest_path_for(artifacts[i]) + ".consumed").size() > NAME_MAX) continue;
    const std::string remains = remains_folder_for(files, artifacts[i], "");
    if (read_consumer(files, remains) &&
        (i < first_folder || has_file_named(files, artifacts[i], artifacts.front()))) {
      refuse_only_copy(path, remains, remedy);
    }
  }
}

}  // namespace kconv
