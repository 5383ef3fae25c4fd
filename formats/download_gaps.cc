#include "formats/download_gaps.h"

#include <algorithm>
#include <array>

#include "formats/checkpoint_entry.h"
#include "formats/io/path.h"
#include "formats/json.h"
#include "formats/limits.h"
#include "quant/error.h"

namespace kconv {
namespace {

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

// `names` are fetched files, of the model or of additions to it.
void add_left_behind(const Download& download, std::vector<std::string> names,
                     std::vector<std::string>& left) {
  Delivery latest;
  for (const std::string& name : names) {
    const Delivery& own = download.fetched.at(name);
    if (download.lists.contains(own.commit) && own.time >= latest.time) latest = own;
  }
  if (latest.commit.empty()) return;
  // A file that was fetched by itself leaves no list, and may be of any repository.
  std::erase_if(names, [&](const std::string& name) {
    const Delivery& own = download.fetched.at(name);
    if (own.time > latest.time) return true;
    if (download.is_listed(name, latest.commit)) return false;
    const bool matters = is_settings_name(name) && download.lists.contains(own.commit);
    return download.is_of_addition(latest.commit) || !(matters || is_base_weights_name(name));
  });
  const auto has_all = [&](const auto& list) {
    return std::ranges::all_of(
        names, [&](const std::string& name) { return download.is_in_revision(name, list.first); });
  };
  if (std::ranges::any_of(download.lists, has_all)) return;
  std::ranges::copy_if(names, std::back_inserter(left), [&](const std::string& name) {
    return !download.is_in_revision(name, latest.commit);
  });
}

}  // namespace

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

std::vector<std::string> addition_warnings(const std::string& folder, const Download& download) {
  std::vector<std::string> warnings;
  for (const auto& [name, delivery] : download.fetched) {
    if (!is_settings_name(name) || !download.is_of_addition(delivery.commit)) continue;
    if (download.lists_checkpoint(delivery.commit)) {
      if (download.is_in_revision(name, download.commit)) continue;
      warnings.push_back(join_path(folder, name) +
                         ": is from another repository or revision than the weights; if an update "
                         "stopped, finish it");
    } else if (name == kAdapterName) {
      for (const std::string other : {"chat_template.jinja", "tokenizer.json"}) {
        if (download.is_listed(other, delivery.commit) &&
            !(download.fetched.contains(other) &&
              download.is_in_revision(other, delivery.commit))) {
          warnings.push_back(join_path(folder, other) +
                             ": is not the one that was published with the adapter; unless that is "
                             "on purpose, download the adapter's whole repository");
        }
      }
    }
  }
  return warnings;
}

std::vector<std::string> absence_warnings(FileSystem& files, const std::string& folder,
                                          const Download& download) {
  std::vector<std::string> warnings = addition_warnings(folder, download);
  for (const std::string& name : absent_names(files, folder, download)) {
    warnings.push_back(absence_warning(join_path(folder, name), download, name));
  }
  return warnings;
}

bool is_unfetched(const Download& download, const std::string& name) {
  return !download.fetched.contains(name) &&
         (is_settings_name(name) || !ends_with_any(name, kExtraEndings));
}

bool shapes_model(FileSystem& files, const std::string& folder, const std::string& name) {
  return name.ends_with(".safetensors") || name == kIndexName || is_missed(files, folder, name);
}

std::vector<std::string> left_behind(const Download& download, std::span<const std::string> names) {
  std::array<std::vector<std::string>, 2> parts;  // the model, and what was added to it
  for (const std::string& name : names) {
    const auto fetched = download.fetched.find(name);
    // Each GGUF is a model of its own.
    if (fetched == download.fetched.end() || name.ends_with(".gguf")) continue;
    parts[download.is_of_addition(fetched->second.commit) ? 1 : 0].push_back(name);
  }
  std::vector<std::string> left;
  for (const std::vector<std::string>& part : parts) add_left_behind(download, part, left);
  return left;
}

std::string_view why_left_behind(const Download& download, const std::string& name) {
  return download.outdated.contains(name)
             ? "is of an earlier revision than other files of the model, as after an update that "
               "stopped"
             : "is not in the revision that other files of the model were updated to";
}

std::optional<std::string> unfinished_download(FileSystem& files, const std::string& folder,
                                               const Download& download, const InputFiles& inputs) {
  std::vector<std::string> used;
  for (const auto& input : inputs) {
    if (shapes_model(files, folder, input->name)) used.push_back(input->name);
  }
  const auto complaint = [&](const std::string& name, std::string_view cause,
                             const std::string& remedy) {
    return fmt::format("{}: {}; if that is on purpose {}, and otherwise {}",
                       join_path(folder, name), cause, download.way_to_disown(), remedy);
  };
  if (!download.stopped.empty()) {
    const std::vector names(download.stopped.begin(), download.stopped.end());
    return complaint(names.front(), kStoppedTransfer, "run " + download.command_for(names));
  }
  std::vector<std::string> names = left_behind(download, used);
  for (const std::string& name : names) {
    if (download.outdated.contains(name)) continue;
    return complaint(name, why_left_behind(download, name),
                     "delete this file and run " + download.command_for({}));
  }
  const std::string_view cause = names.empty() ? "is part of this model, but was not downloaded"
                                               : why_left_behind(download, names.front());
  for (const std::string& name : absent_names(files, folder, download)) {
    if (is_unfetched(download, name)) names.push_back(name);
  }
  if (names.empty()) return std::nullopt;
  return complaint(names.front(), cause, "run " + download.command_for(names));
}

std::optional<std::string> change_of_revision(std::span<const Downloads::Record> consumed,
                                              std::span<const Downloads::Record> present) {
  if (consumed.empty()) return std::nullopt;
  const Download& download = *consumed.front().download;
  const auto outside = [&](std::span<const Downloads::Record> shards, const std::string& revision) {
    std::vector<std::string> names;
    for (const Downloads::Record& shard : shards) {
      if (shard.download == &download && download.fetched.contains(shard.name) &&
          !download.is_in_revision(shard.name, revision)) {
        names.push_back(shard.name);
      }
    }
    return names;
  };
  std::set<std::string> revisions;
  for (const auto& [name, delivery] : download.fetched) revisions.insert(delivery.commit);
  for (const auto& [commit, list] : download.lists) revisions.insert(commit);
  std::optional<std::string> complaint;
  for (const std::string& revision : revisions) {
    if (!outside(consumed, revision).empty()) continue;
    const std::vector<std::string> names = outside(present, revision);
    if (names.empty()) return std::nullopt;
    complaint = fmt::format(
        "{}: is from another revision than the shards that --consume-source has deleted; run {}",
        join_path(download.root, download.prefix + names.front()),
        download.command_for(names, revision));
  }
  return complaint;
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

}  // namespace kconv
