#include "formats/download.h"

#include <algorithm>
#include <array>
#include <sstream>

#include "formats/checkpoint_entry.h"
#include "formats/io/path.h"
#include "formats/json.h"
#include "formats/limits.h"
#include "formats/shell_word.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::string_view kLocalRecords = ".cache/huggingface";
constexpr std::string_view kRepositoryMark = "models--";
constexpr size_t kSha1Digits = 40;

// A model loads without these files, and then reads, ends or pools a text otherwise.
constexpr auto kSettingsNames = std::to_array<std::string_view>(
    {kConfigName, "tokenizer.json", "tokenizer_config.json", "added_tokens.json",
     "special_tokens_map.json", "generation_config.json", "chat_template.jinja",
     "chat_template.json", "sentence_bert_config.json", "config_sentence_transformers.json",
     "modules.json", kAdapterName, kAdapterConfigName});
// transformers does not fetch the files whose names end so unless it needs them, and then it fails
// without them.
constexpr auto kExtraEndings = std::to_array<std::string_view>(
    {"tokenizer.json", "tokenizer_config.json", "quant_config.json", "quantize_config.json",
     "quantization_config.json", "processor_config.json", ".py"});
// A tokenizer.json takes the place of these.
constexpr auto kVocabularyEndings = std::to_array<std::string_view>(
    {".model", ".tiktoken", ".spm", "vocab.json", "vocab.txt", "merges.txt", "bpe.codes"});

bool ends_with_any(std::string_view name, std::span<const std::string_view> endings) {
  return std::ranges::any_of(endings,
                             [&](std::string_view ending) { return name.ends_with(ending); });
}

bool is_settings_name(std::string_view name) {
  return std::ranges::count(kSettingsNames, name) != 0;
}

// Null if it is absent or malformed, which its own hash will show.
Json settings_in(FileSystem& files, const std::string& folder, const std::string& name) {
  if (!files.status(join_path(folder, name))) return {};
  try {
    InputFiles inputs;
    const InputFile& input = add_input(files, inputs, folder, name);
    return name == "modules.json" ? read_json_list(kJsonFileLimit, input)
                                  : read_json(kJsonFileLimit, input);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
    return {};
  }
}

bool is_in_listed_module(FileSystem& files, const std::string& folder, std::string_view name) {
  const Json modules = settings_in(files, folder, "modules.json");
  return std::ranges::any_of(modules.items(), [&](const Json& module) {
    return name.starts_with(module["path"].text() + '/');
  });
}

// One of sentence-transformers. Its pickle is needed only if it has no other weights.
bool is_missed_by_module(FileSystem& files, const std::string& folder, std::string_view name) {
  if (!is_in_listed_module(files, folder, name)) return false;
  const std::string module = parent_path(join_path(folder, name));
  if (name.ends_with(".bin")) return !files.status(join_path(module, kSingleShardName));
  return name.ends_with(".json") || name.ends_with(".safetensors");
}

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
  download.repository = file_name(repository).substr(kRepositoryMark.size());
  if (const size_t at = download.repository.find("--"); at != std::string::npos) {
    download.repository.replace(at, 2, "/");
  }
  download.commit = file_name(download.root);
  for (const std::string& name : files_below(files, download.root)) {
    if (const std::optional<std::string> blob = files.read_link(join_path(download.root, name))) {
      add_file(download, name, {file_name(*blob)});
      if (name.starts_with(download.prefix) && files.status(join_path(download.root, name))) {
        download.fetched[name.substr(download.prefix.size())] = {download.commit};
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
  std::set<std::string> revisions;  // that are known to have this file
  bool is_outdated = false;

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
    shard->is_outdated = tree.empty() && shard->commit != latest;
  }
}

void find_revisions(FileSystem& files, const std::string& records, std::span<LocalRecord> found) {
  std::set<std::string> commits;
  for (const LocalRecord& record : found) commits.insert(record.commit);
  // Every record of a revision may have been renewed, though its files are still here.
  if (is_folder(files, records + "/trees")) {
    for (const std::string& name : sorted_names(files, records + "/trees")) {
      commits.insert(name.substr(0, name.find('.')));
    }
  }
  for (const std::string& commit : commits) {
    const Tree tree = commits.size() > 1 ? read_tree(files, records, commit) : Tree();
    for (LocalRecord& record : found) {
      if (record.commit == commit || (tree.contains(record.name) && !record.differs_from(tree))) {
        record.revisions.insert(commit);
      }
    }
  }
}

// An update renews all the settings before the weights. With no list, any of those may have
// changed. A config that was fetched by itself says nothing of them.
void doubt_older_weights(const Download& download, std::span<LocalRecord> found) {
  const auto config =
      std::ranges::find(found, download.prefix + std::string(kConfigName), &LocalRecord::name);
  const auto has_older_settings = [&](const LocalRecord& record) {
    return record.name.starts_with(download.prefix) && record.commit != download.commit &&
           is_settings_name(record.name.substr(download.prefix.size()));
  };
  if (config == found.end() || std::ranges::any_of(found, has_older_settings)) return;
  for (LocalRecord& record : found) {
    record.is_outdated |=
        record.name.ends_with(".safetensors") && !config->revisions.contains(record.commit);
  }
}

void read_local(FileSystem& files, Download& download) {
  constexpr std::string_view kEnding = ".metadata";
  const std::string records = join_path(download.root, kLocalRecords);
  std::vector<LocalRecord> found;
  double latest = 0;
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
    if (record.time >= latest && is_hash(record.commit)) {
      std::tie(latest, download.commit) = std::tie(record.time, record.commit);
    }
  }
  find_revisions(files, records, found);
  std::map<std::string, std::vector<LocalRecord*>> sets;
  for (LocalRecord& record : found) {
    if (is_hash(record.file.hash)) sets[set_of_shard(record.name)].push_back(&record);
  }
  sets.erase("");
  for (const auto& [set, shards] : sets) hold_to_one_revision(files, records, shards);

  const Tree tree = read_tree(files, records, download.commit);
  if (tree.empty()) doubt_older_weights(download, found);
  for (const LocalRecord& record : found) {
    add_file(download, record.name, record.file);
    if (!record.name.starts_with(download.prefix)) continue;
    const std::string name = record.name.substr(download.prefix.size());
    download.fetched[name] = record.revisions;
    if (record.is_outdated || record.differs_from(tree)) download.outdated.insert(name);
    if (record.is_outdated) download.maybe_mixed.insert(name);
  }
  for (const auto& [name, file] : tree) add_file(download, name, file);
}

std::vector<std::string> absent_names(FileSystem& files, const std::string& folder,
                                      const Download& download) {
  std::vector<std::string> names;
  for (const auto& [name, published] : download.files) {
    if (is_missed(files, folder, name) && !files.status(join_path(folder, name))) {
      names.push_back(name);
    }
  }
  return names;
}

// A model may lie below someone else's home, whose ".cache" is closed to us.
bool has_local_records(FileSystem& files, const std::string& folder) {
  try {
    return is_folder(files, join_path(folder, kLocalRecords) + "/download");
  } catch (const Error&) {
    return false;
  }
}

// Whether the folder is the one of that name in a repository of a hub cache.
bool is_of_repository(const std::string& folder, std::string_view name) {
  return file_name(folder) == name && file_name(parent_path(folder)).starts_with(kRepositoryMark);
}

}  // namespace

Download::Download(FileSystem& file_system, const std::string& path) {
  for (root = absolute_path(file_system.follow_links(path)); root != "/";
       root = parent_path(root)) {
    if (is_of_repository(parent_path(root), "snapshots")) {
      read_cache(file_system, parent_path(parent_path(root)), *this);
      return;
    }
    if (has_local_records(file_system, root)) {
      read_local(file_system, *this);
      return;
    }
    prefix = fmt::format("{}/{}", file_name(root), prefix);
  }
}

const PublishedFile* Download::find(std::string_view name) const {
  const auto found = files.find(name);
  return found == files.end() ? nullptr : &found->second;
}

std::string Download::command_for(std::span<const std::string> names) const {
  std::string command =
      "hf download " + (repository.empty() ? "OWNER/MODEL" : shell_word(repository));
  for (const std::string& name : names) command += ' ' + shell_word(prefix + name);
  if (!commit.empty()) command += " --revision " + shell_word(commit);
  return command +
         (cache.empty() ? " --local-dir " + shell_word(root)
                        : " --cache-dir " + shell_word(cache)) +
         " --force-download";
}

std::string Download::way_to_disown() const {
  return cache.empty() ? "delete " + join_path(root, kLocalRecords)
                       : "copy the model out of the cache";
}

const Download& Downloads::of_folder(const std::string& folder) {
  return by_folder_.try_emplace(folder, files_, folder).first->second;
}

std::optional<Downloads::Record> Downloads::find(std::string path) {
  const std::string target = files_.follow_links(path);
  while (true) {
    const Download& download = of_folder(parent_path(path));
    if (const PublishedFile* published = download.find(file_name(path))) {
      return Record{&download, file_name(path), published};
    }
    if (std::optional<Record> record = find_blob(absolute_path(path))) return record;
    if (named_path(path) == target) return std::nullopt;
    path = files_.read_link(path).value_or(target);
  }
}

std::optional<Downloads::Record> Downloads::find_blob(const std::string& path) {
  const std::string snapshots = join_path(parent_path(parent_path(path)), "snapshots");
  if (!is_of_repository(parent_path(path), "blobs") || !is_folder(files_, snapshots)) {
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

std::string edit_warning(const std::string& path, const Downloads::Record& record) {
  return fmt::format(
      "{}: does not have the hash that it was published with; unless you edited it, run {}", path,
      record.download->command_for({&record.name, 1}));
}

bool is_missed(FileSystem& files, const std::string& folder, std::string_view name) {
  if (name.find('/') != std::string_view::npos) {
    return name.starts_with("additional_chat_templates/") ||
           is_missed_by_module(files, folder, name);
  }
  // That of a processor counts only where the tokenizer has none.
  if (name == "chat_template.json") {
    return !files.status(join_path(folder, "chat_template.jinja")) &&
           settings_in(files, folder, "tokenizer_config.json")["chat_template"].is_null();
  }
  return is_settings_name(name) || ends_with_any(name, kExtraEndings) ||
         (ends_with_any(name, kVocabularyEndings) &&
          !files.status(join_path(folder, "tokenizer.json")));
}

std::string absence_warning(const std::string& path, const Download& download,
                            const std::string& name) {
  return fmt::format("{}: is part of this model, but is missing; fetch it with {}", path,
                     download.command_for({&name, 1}));
}

std::vector<std::string> absence_warnings(FileSystem& files, const std::string& folder,
                                          const Download& download) {
  std::vector<std::string> warnings;
  for (const std::string& name : absent_names(files, folder, download)) {
    warnings.push_back(absence_warning(join_path(folder, name), download, name));
  }
  return warnings;
}

bool is_unfetched(const Download& download, const std::string& name) {
  return !download.fetched.contains(name) &&
         (is_settings_name(name) || !ends_with_any(name, kExtraEndings));
}

std::vector<std::string> left_behind(const Download& download, std::span<const std::string> names) {
  std::map<std::string, size_t> counts;  // of the files that each revision has
  size_t total = 0;
  std::vector<std::string> outdated;
  for (const std::string& name : names) {
    const auto fetched = download.fetched.find(name);
    if (fetched == download.fetched.end()) continue;
    ++total;
    for (const std::string& commit : fetched->second) ++counts[commit];
    if (download.outdated.contains(name) && !download.maybe_mixed.contains(name)) {
      outdated.push_back(name);
    }
  }
  const auto has_all = [&](const auto& revision) { return revision.second == total; };
  return std::ranges::any_of(counts, has_all) ? std::vector<std::string>() : outdated;
}

std::optional<std::string> unfinished_download(FileSystem& files, const std::string& folder,
                                               const Download& download, const InputFiles& inputs) {
  std::vector<std::string> used;
  for (const auto& input : inputs) {
    const std::string& name = input->name;
    if (name.ends_with(".safetensors") || is_missed(files, folder, name)) used.push_back(name);
  }
  std::vector<std::string> names = left_behind(download, used);
  const bool is_mixed = !names.empty();
  for (const std::string& name : absent_names(files, folder, download)) {
    if (is_unfetched(download, name)) names.push_back(name);
  }
  if (names.empty()) return std::nullopt;
  return fmt::format("{}: {}; if that is on purpose {}, and otherwise run {}",
                     join_path(folder, names.front()),
                     is_mixed ? kLeftBehind : "is part of this model, but was not downloaded",
                     download.way_to_disown(), download.command_for(names));
}

std::optional<std::string> mixture_warning(std::span<const Downloads::Record> shards) {
  const Download* first = nullptr;
  std::vector<std::string> names;
  for (const Downloads::Record& shard : shards) {
    if (!shard.download->maybe_mixed.contains(shard.name)) continue;
    if (first == nullptr) first = shard.download;
    if (shard.download == first) names.push_back(shard.name);
  }
  if (first == nullptr) return std::nullopt;
  return fmt::format(
      "{}: is from an earlier revision than other files, which may not belong with it; run {}",
      join_path(first->root, first->prefix + names.front()), first->command_for(names));
}

PublishedHasher::PublishedHasher(const PublishedFile& published, uint64_t size_bytes)
    : published_(published),
      hasher_(published.hash.size() == kSha1Digits ? ShaHasher::Kind::kSha1
                                                   : ShaHasher::Kind::kSha256) {
  if (published.hash.size() == kSha1Digits) {
    add(bytes_of(fmt::format("blob {}{}", size_bytes, '\0')));
  }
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
