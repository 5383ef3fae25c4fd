#include "formats/model_location.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>

#include "formats/checkpoint_entry.h"
#include "formats/expert_store.h"
#include "formats/gguf.h"
#include "formats/io/path.h"
#include "formats/journal.h"
#include "formats/limits.h"
#include "formats/manifest.h"
#include "quant/error.h"

namespace kconv {
namespace {

// As Python's os.path.expanduser. wordexp() would also split, unquote and glob.
std::string expand_user(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t end = std::min(path.find('/'), path.size());
  const char* home = end == 1 ? std::getenv("HOME") : nullptr;
  if (home == nullptr) {
    const passwd* user = end == 1 ? getpwuid(getuid()) : getpwnam(path.substr(1, end - 1).c_str());
    if (user == nullptr) return path;
    home = user->pw_dir;
  }
  return home + path.substr(end);
}

// As os.path.expandvars, which leaves $NAME or ${NAME} as it is if there is no such variable.
std::string expand_variables(std::string path) {
  for (size_t at = path.find('$'); at != std::string::npos; at = path.find('$', at)) {
    const bool is_braced = path[at + 1] == '{';
    const size_t start = at + (is_braced ? 2 : 1);
    size_t end = start;
    while (std::isalnum(static_cast<uint8_t>(path[end])) != 0 || path[end] == '_') ++end;
    const char* value = std::getenv(path.substr(start, end - start).c_str());
    if (value == nullptr || (is_braced && path[end] != '}')) {
      ++at;
      continue;
    }
    path.replace(at, end - at + (is_braced ? 1 : 0), value);
    at += std::string_view(value).size();
  }
  return path;
}

// Where huggingface_hub looks. A .env file or a Dockerfile leaves "~" and "$HOME" for it to expand.
std::string hub_cache() {
  static constexpr std::array<std::pair<const char*, std::string_view>, 4> kPlaces{{
      {"HF_HUB_CACHE", "."},
      {"HUGGINGFACE_HUB_CACHE", "."},
      {"HF_HOME", "hub"},
      {"XDG_CACHE_HOME", "huggingface/hub"},
  }};
  for (const auto& [variable, below] : kPlaces) {
    const char* value = std::getenv(variable);
    if (value == nullptr || *value == '\0') continue;
    return join_path(expand_variables(expand_user(value)), below);
  }
  return expand_user("~/.cache/huggingface/hub");
}

// `repository` is a "models--" folder. A download by commit leaves no ref.
std::string snapshot_in(FileSystem& files, const std::string& repository) {
  const std::string snapshots = join_path(repository, "snapshots");
  const std::string ref = join_path(repository, "refs/main");
  std::vector<std::string> commits;
  if (files.status(ref)) {
    const std::string text = read_within(kNameLimit, *files.open(ref, Access::kRead), ref);
    commits.push_back(text.substr(0, text.find_last_not_of(" \r\n") + 1));
  } else if (is_folder(files, snapshots)) {
    commits = files.open_directory(snapshots)->names();
  }
  if (commits.size() > 1) {
    fail_input("{}: holds {} revisions, and none is marked as main; name one of its folders",
               snapshots, commits.size());
  }
  if (commits.empty() || !stays_inside(commits[0]) ||
      !is_folder(files, join_path(snapshots, commits[0]))) {
    fail_input("{}: holds no downloaded revision; finish the download", repository);
  }
  return join_path(snapshots, commits[0]);
}

std::optional<std::string> find_snapshot(FileSystem& files, std::string id) {
  if (id.ends_with('/')) id.pop_back();
  if (!stays_inside(id) || std::count(id.begin(), id.end(), '/') > 1) return std::nullopt;
  if (const size_t slash = id.find('/'); slash != std::string::npos) id.replace(slash, 1, "--");
  const std::string repository = join_path(hub_cache(), "models--" + id);
  return is_folder(files, repository) ? std::optional(snapshot_in(files, repository))
                                      : std::nullopt;
}

std::optional<std::string> find_split(FileSystem& files, const std::string& path) {
  const std::optional<FileStatus> folder = files.status(parent_path(path));
  if (!path.ends_with(".gguf") || !folder || !folder->is_directory) return std::nullopt;
  std::optional<SplitName> found;
  std::vector<std::string> names = files.open_directory(parent_path(path))->names();
  std::ranges::move(files.consumed_names(), std::back_inserter(names));
  for (const std::string& name : names) {
    const std::optional<SplitName> split = SplitName::parse(name);
    if (!split || split->whole() != file_name(path)) continue;
    if (found && found->count != split->count) {
      fail_input("{}: has two sets of splits, of {} and of {}; name one split", path, found->count,
                 split->count);
    }
    found = split;
  }
  return found ? std::optional(join_path(parent_path(path), found->path())) : std::nullopt;
}

// Without the output of a job that was stopped, downloading again would be the wrong remedy.
void refuse_if_unfinished(FileSystem& files, const std::string& typed) {
  const std::string manifest = manifest_path_for(named_path(typed));
  if (!is_unfinished(files, manifest)) return;
  fail_input("{}: is unfinished, as {} shows; run the command that began it again", typed,
             journal_path_for(manifest));
}

}  // namespace

ModelLocation locate_model(FileSystem& files, const std::string& typed) {
  if (const std::string spine = join_path(typed, kSpineName);
      files.status(spine) && !files.status(join_path(typed, kConfigName))) {
    return {spine, true};
  }
  if (is_folder(files, join_path(typed, "snapshots")) &&
      is_folder(files, join_path(typed, "blobs"))) {
    return {snapshot_in(files, typed)};
  }
  if (const std::optional<FileStatus> status = files.status(typed)) {
    if (status->is_regular && typed.ends_with(kManifestEnding)) {
      fail_input("{}: is a manifest; name what it describes, without {}", typed, kManifestEnding);
    }
    if (status->is_directory && !files.status(join_path(typed, kConfigName))) {
      refuse_if_unfinished(files, typed);
    }
    return {typed, !status->is_directory && (typed.ends_with(".gguf") ||
                                             has_gguf_magic(*files.open(typed, Access::kRead)))};
  }
  if (const std::optional<std::string> split = find_split(files, typed)) return {*split, true};
  if (const std::optional<std::string> snapshot = find_snapshot(files, typed)) return {*snapshot};
  if (const auto split = find_split(files, typed + ".gguf")) return {*split, true};
  refuse_if_unfinished(files, typed);
  fail_input(
      "{}: no such file or folder, nor a repository in the Hugging Face cache; check the "
      "path, or download the model first",
      typed);
}

std::string with_variant(FileSystem& files, const std::string& typed, const std::string& variant) {
  if (variant.empty()) return typed;
  const std::string folder = locate_model(files, typed).path;
  if (!is_folder(files, folder)) {
    fail_usage("--variant: {} is a file already; name its folder, or leave the flag out", folder);
  }
  return join_path(folder, find_entry(files, folder, variant));
}

}  // namespace kconv
