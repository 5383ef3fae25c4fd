#include "formats/checkpoint.h"

#include <algorithm>
#include <set>

#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::string_view kTemplateFolder = "additional_chat_templates";

bool is_companion(std::string_view name) {
  // Not every ".txt": people keep logs beside a model, and a growing log would change the plan.
  static constexpr std::array<std::string_view, 12> kEndings{
      ".json", "merges.txt", "vocab.txt", "dict.txt", ".model", ".jinja",
      ".py",   ".md",        ".tiktoken", ".spm",     ".vocab", ".bpe"};
  static constexpr std::array<std::string_view, 4> kBeginnings{"LICENSE", "LICENCE", "NOTICE",
                                                               "COPYING"};
  if (name.starts_with('.') || name == kConfigName || name.find(".index.") != std::string::npos) {
    return false;
  }
  return std::any_of(kEndings.begin(), kEndings.end(),
                     [&](auto end) { return name.ends_with(end); }) ||
         std::any_of(kBeginnings.begin(), kBeginnings.end(),
                     [&](auto start) { return name.starts_with(start); });
}

std::vector<std::string> sorted_names(FileSystem& files, const std::string& folder) {
  std::vector<std::string> names = files.open_directory(folder)->names();
  std::sort(names.begin(), names.end());
  return names;
}

}  // namespace

Checkpoint::Checkpoint(FileSystem& files, const std::string& path) {
  const std::optional<FileStatus> status = files.status(path);
  const bool is_folder = status && status->is_directory;
  folder_ = is_folder ? path : parent_path(path);
  if (files.status(join_path(folder_, kConfigName))) {
    const InputFile& input = add_input(files, inputs_, folder_, std::string(kConfigName));
    config_ = Json::parse(read_whole(*input.file), input.path);
    // Without a config the folder could be anything, and its other files are none of our business.
    open_companions(files);
  }
  const std::string entry = is_folder ? choose_entry(files) : file_name(path);
  if (entry.ends_with(".json")) {
    open_indexed(files, entry);
  } else {
    open_shards(files, {entry});
  }
}

// The same order as transformers. Folders hold other safetensors files too, so never glob.
std::string Checkpoint::choose_entry(FileSystem& files) const {
  const std::string_view named = config_["transformers_weights"].text();
  for (const std::string_view name : {named, kSingleShardName, kIndexName}) {
    if (stays_inside(name) && files.status(join_path(folder_, name))) return std::string(name);
  }
  std::string remedy = "name a checkpoint folder, a safetensors file or a GGUF";
  for (const std::string& name : sorted_names(files, folder_)) {
    if (name.starts_with("pytorch_model")) {
      remedy = "pickled weights are never loaded, so download the safetensors version";
    } else if (name.ends_with(".safetensors") || name.ends_with(".gguf")) {
      remedy =
          fmt::format("download the index, or name a file such as {}", join_path(folder_, name));
      break;
    }
  }
  fail_input("{}: holds neither {} nor {}; {}", folder_, kSingleShardName, kIndexName, remedy);
}

// The index is parsed twice rather than kept: for the largest models it has half a million entries.
void Checkpoint::open_indexed(FileSystem& files, const std::string& index_name) {
  const InputFile& index = add_input(files, inputs_, folder_, index_name);
  const std::string text = read_whole(*index.file);
  std::set<std::string> names;
  Json::parse_members(
      text, index.path, "weight_map", [&](std::string_view name, const Json& shard) {
        if (!shard.is_string() || !stays_inside(shard.text())) {
          fail_input(
              "{}: tensor \"{}\" does not name a shard inside the folder; download the index again",
              index.path, name);
        }
        names.insert(shard.text());
      });
  if (names.empty()) {
    fail_input("{}: has no \"weight_map\" of tensors; name the model's index or its folder",
               index.path);
  }
  open_shards(files, {names.begin(), names.end()});

  std::vector<bool> listed(tensors_.size());
  Json::parse_members(
      text, index.path, "weight_map", [&](std::string_view name, const Json& shard) {
        const StoredTensor* tensor = find(name);
        if (tensor == nullptr || tensor->data.input->name != shard.text()) {
          fail_input(
              "{}: lacks tensor \"{}\", which the index places there; download both from the "
              "same revision",
              join_path(folder_, shard.text()), name);
        }
        listed[tensor - tensors_.data()] = true;
      });
  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (listed[i]) continue;
    fail_input(
        "{}: holds tensor \"{}\", which the index does not list; download both from the same "
        "revision",
        tensors_[i].data.input->path, tensors_[i].name);
  }
}

void Checkpoint::open_shards(FileSystem& files, const std::vector<std::string>& names) {
  std::vector<std::string> missing;
  for (const std::string& name : names) {
    if (!files.status(join_path(folder_, name))) missing.push_back(join_path(folder_, name));
  }
  if (!missing.empty()) {
    fail_input("{}: shard is missing ({} of {} missing in all); finish the download",
               missing.front(), missing.size(), names.size());
  }
  for (const std::string& name : names) {
    shards_.push_back(&add_input(files, inputs_, folder_, name));
    read_safetensors_header(*shards_.back(), tensors_);
  }

  by_name_.reserve(tensors_.size());
  for (const StoredTensor& tensor : tensors_) by_name_.push_back(&tensor);
  std::stable_sort(by_name_.begin(), by_name_.end(),
                   [](const StoredTensor* a, const StoredTensor* b) { return a->name < b->name; });
  for (size_t i = 1; i < by_name_.size(); ++i) {
    if (by_name_[i]->name != by_name_[i - 1]->name) continue;
    fail_input("{}: holds tensor \"{}\", which is also in {}; download the model again",
               by_name_[i]->data.input->path, by_name_[i]->name, by_name_[i - 1]->data.input->name);
  }
}

void Checkpoint::open_companions(FileSystem& files) {
  const auto add = [&](const std::string& name) {
    const std::optional<FileStatus> status = files.status(join_path(folder_, name));
    if (status && status->is_regular && is_companion(file_name(name))) {
      companions_.push_back(&add_input(files, inputs_, folder_, name));
    }
  };
  for (const std::string& name : sorted_names(files, folder_)) {
    add(name);
    if (name != kTemplateFolder) continue;
    for (const std::string& inner : sorted_names(files, join_path(folder_, name))) {
      add(join_path(name, inner));
    }
  }
}

const StoredTensor* Checkpoint::find(std::string_view name) const {
  const auto found = std::lower_bound(
      by_name_.begin(), by_name_.end(), name,
      [](const StoredTensor* tensor, std::string_view key) { return tensor->name < key; });
  return found != by_name_.end() && (*found)->name == name ? *found : nullptr;
}

const InputFile* Checkpoint::companion(std::string_view name) const {
  for (const InputFile* input : companions_) {
    if (input->name == name) return input;
  }
  return nullptr;
}

Json Checkpoint::companion_json(std::string_view name) const {
  const InputFile* input = companion(name);
  return input == nullptr ? Json() : Json::parse(read_whole(*input->file), input->path);
}

}  // namespace kconv
