#include "formats/download.h"

#include <algorithm>
#include <array>
#include <sstream>
#include <tuple>

#include "formats/checkpoint_entry.h"
#include "formats/git_clone.h"
#include "formats/io/path.h"
#include "formats/journal.h"
#include "formats/json.h"
#include "formats/limits.h"
#include "formats/manifest.h"
#include "formats/shell_word.h"
#include "formats/vocabulary/plain_text.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Version 0.23 of the client had the second.
constexpr std::array kLocalRecords{".cache/huggingface", ".huggingface"};
constexpr std::string_view kRepositoryMark = "models--";
constexpr std::string_view kFromElsewhere =
    "does not have the hash of that file in the repository that others here came from";
constexpr size_t kSha1Digits = 40;

bool is_hash(std::string_view text) {
  return (text.size() == kSha1Digits || text.size() == kSha256Digits) &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

void add_file(Download& download, const std::string& path, PublishedFile file) {
  if (!is_hash(file.hash) || !stays_inside(path) || !path.starts_with(download.prefix)) return;
  const auto [place, is_new] = download.files.emplace(path.substr(download.prefix.size()), file);
  if (!is_new && place->second.hash == file.hash) place->second = std::move(file);
}

using Tree = std::map<std::string, PublishedFile>;

// Only this lists the files that are absent, and gives sizes. Older clients leave none.
Tree read_tree(FileSystem& files, const std::string& records, const std::string& commit) {
  const std::string path = fmt::format("{}/trees/{}.json", records, commit);
  Tree tree;
  if (!is_hash(commit) || !files.status(path)) return tree;
  Json::parse_members(read_within(kJsonFileLimit, *files.open(path, Access::kRead), path), path,
                      "files", [&](std::string_view name, const Json& entry) {
                        const bool is_large = entry["lfs_sha256"].is_string();
                        const std::optional<uint64_t> size = entry["lfs_size"].count();
                        tree[std::string(name)] = {
                            entry[is_large ? "lfs_sha256" : "blob_id"].text(),
                            size ? size : entry["size"].count()};
                      });
  return tree;
}

// A blob may itself be a link, to a name that is another kind of hash.
void read_cache(FileSystem& files, const std::string& repository, Download& download) {
  download.cache = parent_path(repository);
  if (const std::string name = file_name(repository); name.starts_with(kRepositoryMark)) {
    download.repository = name.substr(kRepositoryMark.size());
  }
  if (const size_t at = download.repository.find("--"); at != std::string::npos) {
    download.repository.replace(at, 2, "/");
  }
  download.commit = file_name(download.root);
  for (const std::string& name : files_below(files, download.root)) {
    if (const std::optional<std::string> blob = files.read_link(join_path(download.root, name))) {
      add_file(download, name, {file_name(*blob)});
      if (name.starts_with(download.prefix) && files.status(join_path(download.root, name))) {
        download.fetched[name.substr(download.prefix.size())] = {download.commit, file_name(*blob)};
      }
    }
  }
  for (const auto& [name, file] : read_tree(files, repository, download.commit)) {
    add_file(download, name, file);
  }
}

// Its file has three lines: the commit, the hash and the time.
struct LocalRecord {
  std::string name;
  std::string commit;
  PublishedFile file;
  double time = 0;
  std::string delivered_hash;
  std::string later_commit;  // one that may have changed it, and that left no list

  bool differs_from(const Tree& tree) const {
    const auto listed = tree.find(name);
    return listed != tree.end() && listed->second.hash != file.hash;
  }
};

// What the shards of one set have in common: all but their number. Empty for any other file.
std::string set_of_shard(const std::string& name) {
  const size_t of = name.rfind("-of-");
  if (of == std::string::npos && !name.ends_with(".safetensors")) return "";
  const size_t end = of != std::string::npos ? of : name.rfind('.');
  const size_t start = name.find_last_not_of("0123456789", end - 1) + 1;
  const std::string stem = name.substr(0, start);
  const bool is_numbered =
      of != std::string::npos || stem.ends_with("layers-") || stem.ends_with("model-");
  return is_numbered && start < end ? stem + '*' + name.substr(end) : "";
}

// An update that was stopped leaves shards of two revisions, each with its own hash. Unless one
// revision has them all, they must have the hashes of the latest.
void hold_to_one_revision(FileSystem& files, const std::string& records,
                          const std::vector<LocalRecord*>& shards) {
  std::set<std::string> commits;
  for (const LocalRecord* shard : shards) commits.insert(shard->commit);
  if (commits.size() == 1) return;
  for (const std::string& commit : commits) {
    const Tree tree = read_tree(files, records, commit);
    const auto differs = [&](const LocalRecord* shard) { return shard->differs_from(tree); };
    if (!tree.empty() && std::ranges::none_of(shards, differs)) return;
  }
  const std::string& latest = std::ranges::max(shards, {}, &LocalRecord::time)->commit;
  const Tree tree = read_tree(files, records, latest);
  for (LocalRecord* shard : shards) {
    if (shard->differs_from(tree)) shard->file = tree.at(shard->name);
    if (tree.empty() && shard->commit != latest) shard->later_commit = latest;
  }
}

std::vector<LocalRecord> read_records(FileSystem& files, const std::string& records) {
  constexpr std::string_view kEnding = ".metadata";
  std::vector<LocalRecord> found;
  for (const std::string& name : files_below(files, records + "/download")) {
    const std::string path = fmt::format("{}/download/{}", records, name);
    if (!name.ends_with(kEnding) ||
        files.status(path).value_or(FileStatus{.size_bytes = kMiB}).size_bytes > kKiB) {
      continue;
    }
    LocalRecord& record = found.emplace_back();
    record.name = name.substr(0, name.size() - kEnding.size());
    std::istringstream lines(read_whole(files, path));
    lines >> record.commit >> record.file.hash >> record.time;
    if (!is_hash(record.commit)) record.commit.clear();
    record.delivered_hash = record.file.hash;
  }
  std::ranges::stable_sort(found, {}, &LocalRecord::time);
  return found;
}

// A list may outlast every record of its revision, since an update renews those of unchanged files.
void read_lists(FileSystem& files, const std::string& records, Download& download) {
  if (!is_folder(files, records + "/trees")) return;
  for (const std::string& list : sorted_names(files, records + "/trees")) {
    const std::string commit = list.substr(0, list.find('.'));
    for (const auto& [name, file] : read_tree(files, records, commit)) {
      if (!name.starts_with(download.prefix) || !is_hash(file.hash)) continue;
      download.lists[commit][name.substr(download.prefix.size())] = file.hash;
    }
  }
}

bool is_core_name(const std::string& name) {
  return name == kConfigName || name == kIndexName || is_base_weights_name(name);
}

// An update brings the config early. A later download that brought neither that nor weights has
// only taken files from another model, such as its tokenizer.
void find_additions(Download& download) {
  std::set<std::string> own;
  double latest = 0;
  for (const auto& [name, delivery] : download.fetched) {
    if (!is_core_name(name)) continue;
    own.insert(delivery.commit);
    latest = std::max(latest, delivery.time);
  }
  for (const auto& [commit, list] : download.lists) {
    if (!download.lists_checkpoint(commit)) download.additions.insert(commit);
  }
  for (const auto& [name, delivery] : download.fetched) {
    if (!own.empty() && !own.contains(delivery.commit) && delivery.time > latest &&
        download.lists.contains(delivery.commit)) {
      download.additions.insert(delivery.commit);
    }
  }
}

// That of the latest weights or settings. One with a list is better, and an adapter's is the worst.
std::string commit_of_model(const Download& download) {
  const auto rank = [&](const auto& entry) {
    const auto& [name, delivery] = entry;
    const bool is_part = (is_base_weights_name(name) || is_settings_name(name)) &&
                         !download.is_of_addition(delivery.commit);
    return std::tuple(is_part, download.lists.contains(delivery.commit), delivery.time);
  };
  return std::ranges::max_element(download.fetched, {}, rank)->second.commit;
}

// Compares each file with the latest list of its kind.
void find_outdated(Download& download) {
  std::array<Delivery, 2> latest;
  for (const auto& [name, delivery] : download.fetched) {
    Delivery& own = latest[download.is_of_addition(delivery.commit) ? 1 : 0];
    if (download.lists.contains(delivery.commit) && delivery.time >= own.time) own = delivery;
  }
  for (const auto& [name, delivery] : download.fetched) {
    const Delivery& own = latest[download.is_of_addition(delivery.commit) ? 1 : 0];
    if (delivery.time <= own.time && download.is_listed(name, own.commit) &&
        !download.is_in_revision(name, own.commit)) {
      download.outdated[name] = own.commit;
    }
  }
}

// An update renews all the settings before the weights. With no list, any of those may have
// changed. A config that was fetched by itself says nothing of them.
void doubt_older_weights(Download& download) {
  const auto config = download.fetched.find(kConfigName);
  if (config == download.fetched.end()) return;
  const std::string& commit = config->second.commit;
  const auto has_other_settings = [&](const auto& entry) {
    return is_settings_name(entry.first) && entry.second.commit != commit;
  };
  if (download.lists.contains(commit) ||
      std::ranges::any_of(download.fetched, has_other_settings)) {
    return;
  }
  for (const auto& [name, delivery] : download.fetched) {
    if (is_base_weights_name(name) && delivery.time < config->second.time &&
        !download.is_in_revision(config->first, delivery.commit)) {
      download.outdated[name] = commit;
      download.maybe_mixed.insert(name);
    }
  }
}

// The client keeps part of a file under a name with its hash. A stopped update of the model itself
// is judged by its revisions, since the earlier one may be whole.
void find_stopped(FileSystem& files, const std::string& records, Download& download) {
  // After an error of the network it leaves only the list.
  for (const std::string& commit : download.additions) {
    if (download.lists_checkpoint(commit)) continue;
    for (const std::string& name : {std::string(kAdapterConfigName), std::string(kAdapterName)}) {
      if (!download.is_listed(name, commit) || download.fetched.contains(name)) continue;
      download.stopped.insert(name);
      download.outdated[name] = commit;
    }
  }
  for (const std::string& part : files_below(files, records + "/download")) {
    if (!part.ends_with(".incomplete")) continue;
    for (const auto& [commit, list] : download.lists) {
      for (const auto& [name, hash] : list) {
        if (!is_settings_name(name) || part.find(hash) == std::string::npos) continue;
        if (download.fetched.contains(name) &&
            (!download.is_of_addition(commit) || download.is_in_revision(name, commit))) {
          continue;
        }
        download.stopped.insert(name);
        download.outdated[name] = commit;
      }
    }
  }
}

// People fetch a base model's tokenizer into the folder of their own fine-tune. Its list then says
// nothing of their files.
bool is_another_model(FileSystem& files, const Download& download, const Tree& tree) {
  const std::string config = download.prefix + std::string(kConfigName);
  const std::string path = join_path(download.root, config);
  const auto is_part = [](const auto& entry) { return is_core_name(entry.first); };
  return std::ranges::none_of(download.fetched, is_part) && tree.contains(config) &&
         files.status(path) &&
         !has_published_hash(*files.open(path, Access::kRead), tree.at(config), StreamBuffer(kMiB),
                             [](uint64_t) {});
}

void read_local(FileSystem& files, Download& download) {
  const std::string& records = download.records;
  std::vector<LocalRecord> found = read_records(files, records);
  if (found.empty()) return;
  std::map<std::string, std::vector<LocalRecord*>> sets;
  for (LocalRecord& record : found) {
    if (is_hash(record.file.hash)) sets[set_of_shard(record.name)].push_back(&record);
  }
  sets.erase("");
  for (const auto& [set, shards] : sets) hold_to_one_revision(files, records, shards);

  for (const LocalRecord& record : found) {
    if (!record.name.starts_with(download.prefix)) continue;
    const std::string name = record.name.substr(download.prefix.size());
    download.fetched[name] = {record.commit, record.delivered_hash, record.time};
    if (record.later_commit.empty()) continue;
    download.outdated[name] = record.later_commit;
    download.maybe_mixed.insert(name);
  }
  read_lists(files, records, download);
  find_additions(download);
  download.commit = download.fetched.empty() ? found.back().commit : commit_of_model(download);
  find_outdated(download);
  doubt_older_weights(download);
  find_stopped(files, records, download);

  Tree tree = read_tree(files, records, download.commit);
  if (is_another_model(files, download, tree)) tree.clear();
  for (const LocalRecord& record : found) {
    // The record of a file outlasts its deletion, though the model may no longer have it.
    if (tree.empty() || tree.contains(record.name) ||
        files.status(join_path(download.root, record.name))) {
      add_file(download, record.name, record.file);
    }
  }
  for (const auto& [name, file] : tree) add_file(download, name, file);
  for (const auto& [name, file] : download.files) {
    if (!download.fetched.contains(name) &&
        files.status(join_path(download.root, download.prefix + name))) {
      download.from_elsewhere.insert(name);
    }
  }
}

// False unless the folder is a clone.
bool read_clone(FileSystem& files, Download& download) {
  const std::vector<TrackedFile> tracked = tracked_files_of(files, download.root);
  if (tracked.empty()) return false;
  download.client = Download::Client::kGit;
  for (const TrackedFile& file : tracked) {
    if (!file.path.starts_with(download.prefix)) continue;
    add_file(download, file.path, {file.blob_id, std::nullopt, true, file.is_pointer});
    download.fetched[file.path.substr(download.prefix.size())] = {
        "", file.blob_id, static_cast<double>(file.modified_seconds)};
  }
  return true;
}

// False unless the folder has Ollama's blobs, which are named by their hashes.
bool read_ollama_blobs(FileSystem& files, Download& download) {
  constexpr std::string_view kStart = "sha256-";
  if (!download.prefix.empty() || file_name(download.root) != "blobs" ||
      !is_folder(files, download.root)) {
    return false;
  }
  for (const std::string& name : sorted_names(files, download.root)) {
    if (name.starts_with(kStart)) add_file(download, name, {name.substr(kStart.size())});
  }
  if (download.files.empty()) return false;
  download.client = Download::Client::kOllama;
  return true;
}

// A model may lie below someone else's home, whose ".cache" is closed to us.
bool has_local_records(FileSystem& files, const std::string& records) {
  try {
    return is_folder(files, records + "/download");
  } catch (const Error&) {
    return false;
  }
}

// Whether the folder is the one of that name in a repository of a hub cache. That may have been
// moved or mounted under another name.
bool is_of_repository(FileSystem& files, const std::string& folder, std::string_view name) {
  const std::string repository = parent_path(folder);
  return file_name(folder) == name && (file_name(repository).starts_with(kRepositoryMark) ||
                                       (is_folder(files, join_path(repository, "snapshots")) &&
                                        is_folder(files, join_path(repository, "blobs"))));
}

}  // namespace

Download::Download(FileSystem& file_system, const std::string& path, bool skips_hub) {
  for (root = absolute_path(file_system.follow_links(path)); root != "/";
       root = parent_path(root)) {
    if (is_of_repository(file_system, parent_path(root), "snapshots")) {
      read_cache(file_system, parent_path(parent_path(root)), *this);
      return;
    }
    for (const char* name : kLocalRecords) {
      if (skips_hub || !has_local_records(file_system, join_path(root, name))) continue;
      records = join_path(root, name);
      read_local(file_system, *this);
      return;
    }
    if (read_clone(file_system, *this) || read_ollama_blobs(file_system, *this)) return;
    prefix = fmt::format("{}/{}", file_name(root), prefix);
  }
}

const PublishedFile* Download::find(std::string_view name) const {
  const auto found = files.find(name);
  return found == files.end() ? nullptr : &found->second;
}

bool Download::is_listed(const std::string& name, const std::string& revision) const {
  const auto list = lists.find(revision);
  return list != lists.end() && list->second.contains(name);
}

bool Download::is_in_revision(const std::string& name, const std::string& revision) const {
  const Delivery& delivery = fetched.at(name);
  return delivery.commit == revision ||
         (is_listed(name, revision) && lists.at(revision).at(name) == delivery.hash);
}

bool Download::lists_checkpoint(const std::string& revision) const {
  return std::ranges::any_of(lists.at(revision), [](const auto& entry) {
    return entry.first.starts_with("model") &&
           entry.first.find(".safetensors") != std::string::npos;
  });
}

std::string Download::command_for(std::span<const std::string> names) const {
  const auto revision_of = [&](const std::string& name) {
    if (outdated.contains(name)) return outdated.at(name);
    return fetched.contains(name) ? fetched.at(name).commit : commit;
  };
  const std::string revision = names.empty() ? commit : revision_of(names.front());
  std::vector<std::string> alike;  // the others may be of another repository
  std::ranges::copy_if(names, std::back_inserter(alike), [&](const std::string& name) {
    return is_of_addition(revision_of(name)) == is_of_addition(revision);
  });
  return command_for(alike, revision);
}

std::string Download::command_for(std::span<const std::string> names,
                                  const std::string& revision) const {
  if (client != Client::kHub) {
    // Neither would replace a file that seems to be there, and it may be the user's only copy.
    std::string command;
    std::string paths;
    for (const std::string& name : names) {
      const std::string path = join_path(root, prefix + name);
      command += fmt::format("mv {} {}; ", shell_word(path), shell_word(path + ".old"));
      paths += ' ' + shell_word(path);
    }
    if (client == Client::kOllama) return command + "ollama pull MODEL";
    return command + fmt::format("git -C {} checkout --{}", shell_word(root), paths);
  }
  std::string command =
      "hf download " + (repository.empty() ? "OWNER/MODEL" : shell_word(repository));
  for (const std::string& name : names) command += ' ' + shell_word(prefix + name);
  if (!revision.empty()) command += " --revision " + shell_word(revision);
  command +=
      cache.empty() ? " --local-dir " + shell_word(root) : " --cache-dir " + shell_word(cache);
  return names.empty() ? command : command + " --force-download";
}

std::string Download::way_to_disown() const {
  if (client == Client::kGit) return "untrack it with \"git rm --cached\"";
  if (client != Client::kHub) return "rename it";
  return cache.empty() ? "delete " + records : "copy the model out of the cache";
}

const Download& Downloads::of_folder(const std::string& folder, bool skips_hub) {
  return by_folder_.try_emplace({folder, skips_hub}, files_, folder, skips_hub).first->second;
}

const std::set<std::string>& Downloads::names_in(const std::string& manifest) {
  const auto [place, is_new] = by_manifest_.try_emplace(manifest);
  if (is_new && !is_folder(files_, manifest) &&
      starts_as_manifest(*files_.open(manifest, Access::kRead))) {
    const ManifestHead head = ManifestReader(files_, manifest).head();
    for (const ManifestFile& file : head.files) place->second.insert(file_name(file.path));
  }
  return place->second;
}

// kconv writes a manifest after its files. A file that is later than that was changed by another.
bool Downloads::was_written_over(const Download& download, const std::string& path) {
  const auto delivery = download.fetched.find(file_name(path));
  if (!download.cache.empty() || delivery == download.fetched.end()) return false;
  const int64_t written_ns = files_.status(path).value_or(FileStatus{}).modified_ns;
  if (static_cast<double>(written_ns) * 1e-9 <= delivery->second.time) return false;
  const std::string folder = parent_path(absolute_path(path));
  for (const std::string& artifact :
       {artifact_of_gguf(files_, path), folder, parent_path(folder)}) {
    const std::string manifest = manifest_path_for(artifact);
    if (files_.status(manifest).value_or(FileStatus{}).modified_ns >= written_ns &&
        of_folder(parent_path(manifest)).find(file_name(manifest)) == nullptr &&
        names_in(manifest).contains(file_name(path))) {
      return true;
    }
  }
  return false;
}

std::optional<Downloads::Record> Downloads::find(std::string path) {
  const std::string target = files_.follow_links(path);
  while (true) {
    const Download& of_hub = of_folder(parent_path(path));
    const bool is_left_out = !of_hub.records.empty() && of_hub.find(file_name(path)) == nullptr;
    const Download& download = is_left_out ? of_folder(parent_path(path), true) : of_hub;
    if (const PublishedFile* published = download.find(file_name(path))) {
      if (was_written_over(download, path)) return std::nullopt;
      return Record{&download, file_name(path), published};
    }
    if (std::optional<Record> record = find_blob(absolute_path(path))) return record;
    if (named_path(path) == target) return std::nullopt;
    path = files_.read_link(path).value_or(target);
  }
}

std::optional<Downloads::Record> Downloads::find_blob(const std::string& path) {
  const std::string snapshots = join_path(parent_path(parent_path(path)), "snapshots");
  if (!is_of_repository(files_, parent_path(path), "blobs") || !is_folder(files_, snapshots)) {
    return std::nullopt;
  }
  for (const std::string& commit : sorted_names(files_, snapshots)) {
    if (!is_hash(commit)) continue;
    const Download& download = of_folder(join_path(snapshots, commit));
    for (const auto& [name, published] : download.files) {
      if (published.hash == file_name(path)) return Record{&download, name, &published};
    }
  }
  return std::nullopt;
}

std::string command_to_fetch(std::span<const Downloads::Record> records) {
  const Download* first = nullptr;
  std::vector<std::string> names;
  for (const Downloads::Record& record : records) {
    if (record.download->files.empty() || record.download->from_elsewhere.contains(record.name)) {
      continue;
    }
    if (first == nullptr) first = record.download;
    if (record.download == first) names.push_back(record.name);
  }
  return first != nullptr ? first->command_for(names) : "";
}

std::string damage_complaint(const std::string& path, std::span<const Downloads::Record> records) {
  const Download& download = *records.front().download;
  if (download.from_elsewhere.contains(records.front().name)) {
    return fmt::format("{}: {}; if it is your own {}, and otherwise download it again", path,
                       kFromElsewhere, download.way_to_disown());
  }
  return fmt::format(
      "{}: does not have the hash that it was published with; if you changed it on purpose {}, and "
      "otherwise run {}",
      path, download.way_to_disown(), command_to_fetch(records));
}

std::string edit_warning(const std::string& path, const Downloads::Record& record) {
  if (record.download->from_elsewhere.contains(record.name)) {
    return fmt::format("{}: {}; unless it is your own, download it again", path, kFromElsewhere);
  }
  return fmt::format(
      "{}: does not have the hash that it was published with; unless you edited it, run {}", path,
      command_to_fetch({&record, 1}));
}

PublishedHasher::PublishedHasher(const PublishedFile& published, uint64_t size_bytes)
    : published_(published), size_bytes_(size_bytes) {
  const bool is_blob_id = published.hash.size() == kSha1Digits;
  if (!is_blob_id || published.may_be_pointer) of_contents_.emplace(ShaHasher::Kind::kSha256);
  // A pattern may have been added after a small file was.
  if (!is_blob_id || (published.is_pointer && size_bytes > 100 * kMiB)) return;
  of_blob_.emplace(ShaHasher::Kind::kSha1).add(bytes_of(blob_header(size_bytes)));
}

void PublishedHasher::add(Bytes data) {
  if (of_blob_) of_blob_->add(data);
  if (of_contents_) of_contents_->add(data);
  // The hub keeps any larger file in git-lfs.
  if (published_.may_be_pointer && size_bytes_ <= 10 * kMiB) text_.append(data.begin(), data.end());
}

bool PublishedHasher::matches() {
  if (text_.starts_with(kPointerStart)) return false;
  if (of_blob_ && of_blob_->finish() == published_.hash) return true;
  if (!of_contents_) return false;
  const std::string sha256 = of_contents_->finish();
  if (!published_.may_be_pointer) return sha256 == published_.hash;
  // git may write CRLF as it checks a text out.
  return pointer_id(sha256, size_bytes_) == published_.hash ||
         (!text_.empty() && blob_id(replace_all(text_, "\r\n", "\n")) == published_.hash);
}

bool has_published_hash(const File& file, const PublishedFile& published,
                        const StreamBuffer& buffer, const std::function<void(uint64_t)>& advance) {
  const uint64_t size_bytes = file.status().size_bytes;
  PublishedHasher hasher(published, size_bytes);
  for (uint64_t at = 0; at < size_bytes; at += buffer.bytes().size()) {
    const MutableBytes part =
        buffer.bytes().first(std::min(buffer.bytes().size(), size_bytes - at));
    file.stream_in(at, part);
    hasher.add(part);
    advance(part.size());
  }
  return hasher.matches();
}

std::vector<std::string> files_below(FileSystem& files, const std::string& folder) {
  std::vector<std::string> found;
  for (const std::string& name : sorted_names(files, folder)) {
    const std::string path = join_path(folder, name);
    if (files.read_link(path) || !is_folder(files, path)) {
      found.push_back(name);
      continue;
    }
    for (const std::string& inner : files_below(files, path)) {
      found.push_back(join_path(name, inner));
    }
  }
  return found;
}

}  // namespace kconv
