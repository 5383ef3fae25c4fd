#include "formats/checkpoint_entry.h"

#include <algorithm>
#include <array>

#include "formats/checkpoint_index.h"
#include "formats/expert_store.h"
#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

// What downloaders keep beside a file. With aria2's, the file already has its full length.
constexpr std::array<std::string_view, 4> kUnfinishedEndings{".incomplete", ".aria2", ".part",
                                                             ".crdownload"};
constexpr std::array<std::string_view, 5> kPickleEndings{".bin", ".pt", ".pth", ".ckpt",
                                                         ".bin.index.json"};

template <class Endings>
bool has_ending(std::string_view name, const Endings& endings) {
  return std::ranges::any_of(endings,
                             [&](std::string_view ending) { return name.ends_with(ending); });
}

// Also looks where the hub's client keeps them: in its cache, and under a --local-dir.
bool has_unfinished_download(FileSystem& files, const std::string& folder) {
  return std::ranges::any_of(
      std::array{".", "../../blobs", ".cache/huggingface/download"}, [&](const char* place) {
        const std::string path = folder + "/" + place;
        return is_folder(files, path) &&
               std::ranges::any_of(sorted_names(files, path), [](const std::string& name) {
                 return has_ending(name, kUnfinishedEndings);
               });
      });
}

std::string single_name(const std::string& variant) {
  return variant.empty() ? std::string(kSingleShardName)
                         : fmt::format("model.{}.safetensors", variant);
}

std::string index_name(const std::string& variant) {
  return variant.empty() ? std::string(kIndexName)
                         : fmt::format("model.safetensors.index.{}.json", variant);
}

std::string variants_among(const std::vector<std::string>& names) {
  std::string list;
  for (const std::string& name : names) {
    const size_t end = name.rfind('.');
    if (end == std::string::npos || end == 0) continue;
    const size_t start = name.rfind('.', end - 1) + 1;
    const std::string variant = name.substr(start, end - start);
    const bool is_shard = variant.find("-of-") != std::string::npos;
    if (variant.empty() || is_shard ||
        (name != single_name(variant) && name != index_name(variant))) {
      continue;
    }
    list += (list.empty() ? "" : " or ") + variant;
  }
  return list;
}

std::string remedy_for_no_entry(FileSystem& files, const std::string& folder, bool has_variant) {
  const std::vector<std::string> names = sorted_names(files, folder);
  if (const std::string variants = variants_among(names); !variants.empty()) {
    return "give --variant " + variants;
  }
  if (has_unfinished_download(files, folder)) {
    return "a download into it is unfinished, so finish that";
  }
  if (has_variant) return "it has no variants, so leave out --variant";
  if (std::ranges::count(names, kAdapterConfigName) != 0 && !has_own_weights(files, folder)) {
    return "it has an adapter but not its base, so copy the base model's files into it";
  }
  for (const std::string& name : names) {
    if (name.starts_with('.')) continue;
    if (name.find("-of-") != std::string::npos && name.ends_with(".safetensors")) {
      return "it has shards, so download their index";
    }
    if ((name.ends_with(".safetensors") && name != kAdapterName) || name.ends_with(".gguf")) {
      return "name a file such as " + join_path(folder, name);
    }
  }
  if (file_name(named_path(folder)) == kExpertFolder) return "name the store that it belongs to";
  if (std::ranges::any_of(
          names, [](const std::string& name) { return has_ending(name, kPickleEndings); })) {
    return "pickled weights are never loaded, so download the safetensors version, or save the "
           "model again with transformers";
  }
  return "name a checkpoint folder, a safetensors file or a GGUF";
}

// Shards of the missing one's series, but of another count, such as a newer revision leaves.
std::string other_series(FileSystem& files, const std::string& folder, const std::string& missing) {
  const size_t of = missing.rfind("-of-");
  if (of == std::string::npos) return "";
  const std::string stem = missing.substr(0, missing.rfind('-', of - 1) + 1);
  for (const std::string& name : sorted_names(files, folder)) {
    if (name.starts_with(stem) && name.ends_with(".safetensors") &&
        !name.ends_with(missing.substr(of))) {
      return name;
    }
  }
  return "";
}

}  // namespace

bool is_settings_name(std::string_view name) {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {kConfigName, "tokenizer.json", "tokenizer_config.json", "added_tokens.json",
       "special_tokens_map.json", "generation_config.json", "chat_template.jinja",
       "chat_template.json", "sentence_bert_config.json", "config_sentence_transformers.json",
       "modules.json", "embedding_config.json", kHadamardName, kAdapterName, kAdapterConfigName});
  return std::ranges::count(kNames, name) != 0;
}

bool is_loaded_companion(std::string_view name) {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"tokenizer.model", "tiktoken.model", "vocab.json", "vocab.txt", "merges.txt",
       "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"});
  return is_settings_name(name) || std::ranges::count(kNames, name) != 0 ||
         (parent_path(std::string(name)) == kTemplateFolder && name.ends_with(".jinja"));
}

bool is_base_weights_name(std::string_view name) {
  return name.ends_with(".safetensors") && name.find(kAdapterName) == std::string_view::npos;
}

// Trainers leave their own state beside an adapter, under names such as pytorch_model.bin too. As
// in transformers, that is a model only if it has a config.
bool has_own_weights(FileSystem& files, const std::string& folder) {
  const bool has_config = files.status(join_path(folder, kConfigName)).has_value();
  std::vector<std::string> names = sorted_names(files, folder);
  std::ranges::move(files.consumed_names(), std::back_inserter(names));
  return std::ranges::any_of(names, [&](const std::string& name) {
    const bool is_safe = name.find(".safetensors") != std::string::npos;
    if (name.starts_with("model") && is_safe) return true;
    return has_config && (name.starts_with("pytorch_model.") ||
                          name.starts_with("pytorch_model-") || name.starts_with("consolidated") ||
                          (is_safe && !name.starts_with('.') && !name.starts_with("adapter_") &&
                           name != "value_head.safetensors"));
  });
}

std::string find_entry(FileSystem& files, const std::string& folder, const std::string& variant) {
  const std::string single = single_name(variant);
  const std::string index = index_name(variant);
  const bool has_index = files.status(join_path(folder, index)).has_value();
  const bool is_single = files.status(join_path(folder, single)).has_value() &&
                         !(has_index && is_one_of_shards(files, folder, single, index));
  if (is_single && has_index) expect_agreement(files, folder, single, index);
  if (is_single || has_index) return is_single ? single : index;
  fail_input("{}: holds neither {} nor {}; {}", folder, single, index,
             remedy_for_no_entry(files, folder, !variant.empty()));
}

void expect_shards(FileSystem& files, const std::string& folder,
                   const std::vector<std::string>& names) {
  std::vector<std::string> missing;
  for (const std::string& name : names) {
    const std::string path = join_path(folder, name);
    if (has_ending(name, kPickleEndings)) {
      fail_input(
          "{}: is a pickle, which could run code and is never loaded; download the safetensors "
          "version, or save the model again with transformers",
          path);
    }
    for (const std::string_view ending : kUnfinishedEndings) {
      if (!files.status(path + std::string(ending))) continue;
      fail_input(
          "{0}: is still being downloaded, as {0}{1} shows; finish the download, or delete that "
          "file",
          path, ending);
    }
    if (!files.status(path)) missing.push_back(name);
  }
  if (missing.empty()) return;
  const bool is_under_way = has_unfinished_download(files, folder);
  const std::string other = is_under_way ? "" : other_series(files, folder, missing.front());
  fail_input("{}: shard is missing ({} of {} missing in all){}", join_path(folder, missing.front()),
             missing.size(), names.size(),
             !other.empty() ? fmt::format(", but {} is there, so the index is stale; download the "
                                          "index of the same revision",
                                          other)
             : is_under_way ? ", and a download is unfinished; finish the download"
                            : "; finish the download");
}

}  // namespace kconv
