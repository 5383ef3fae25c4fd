#include "formats/checkpoint.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <set>
#include <utility>

#include "formats/checkpoint_index.h"
#include "formats/download.h"
#include "formats/inventory.h"
#include "formats/io/path.h"
#include "formats/json_writer.h"
#include "formats/letter_case.h"
#include "formats/limits.h"
#include "formats/model_card.h"
#include "formats/model_location.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::string_view kModuleListName = "modules.json";

// transformers loads these besides the weights: Qwen2.5-Omni's voices, WeatherNext's mask and MMS's
// languages.
bool is_side_data(std::string_view name) {
  return name == "spk_dict.pt" || name == "attention_mask.safetensors" ||
         (name.starts_with("adapter.") && name.ends_with(".safetensors") &&
          name != "adapter.safetensors");
}

// A processor saves each further tokenizer in a folder, and Wav2Vec2's its n-gram model.
bool is_processors_folder(FileSystem& files, const std::string& folder, const std::string& name) {
  if (name == "language_model") return files.status(join_path(folder, "alphabet.json")).has_value();
  return name.ends_with("_tokenizer") && is_folder(files, join_path(folder, name)) &&
         files.status(join_path(join_path(folder, name), "tokenizer_config.json"));
}

bool is_companion(std::string_view name) {
  // Not every ".txt": people keep logs beside a model, and a growing log would change the plan.
  static constexpr std::array<std::string_view, 15> kEndings{
      ".json",  "merges.txt", "vocab.txt", "dict.txt",   ".model",
      ".jinja", ".py",        ".md",       ".tiktoken",  ".spm",
      ".vocab", ".bpe",       "bpe.codes", ".tokenizer", "tokenizer.jsonl"};
  static constexpr std::array<std::string_view, 5> kBeginnings{"LICENSE", "LICENCE", "NOTICE",
                                                               "COPYING", "rwkv_vocab"};
  if (name.starts_with('.') || name == kConfigName || name.find(".index.") != std::string::npos) {
    return false;
  }
  return is_side_data(name) ||
         std::any_of(kEndings.begin(), kEndings.end(),
                     [&](auto end) { return name.ends_with(end); }) ||
         std::any_of(kBeginnings.begin(), kBeginnings.end(),
                     [&](auto start) { return name.starts_with(start); });
}

// Given such a repository's id, transformers loads the adapter's base and not the weights beside
// it, which are often the two merged.
void refuse_adapter_of_another_base(FileSystem& files, const Checkpoint& checkpoint) {
  const InputFile* settings = checkpoint.companion(kAdapterConfigName);
  if (settings == nullptr || !files.read_link(settings->path)) return;
  const std::string repository = lower_case(Download(files, checkpoint.folder()).repository);
  const std::string base = read_json(kConfigLimit, *settings)["base_model_name_or_path"].text();
  if (repository.empty() || base.empty() || lower_case(base) == repository) return;
  fail_input(
      "{}: is for the base \"{}\", so the weights beside it may have it merged already; copy those "
      "weights without the adapter, or the adapter into a copy of its base",
      settings->path, base);
}

bool is_of_template(std::string_view name) {
  return name.starts_with("chat_template.") || name.starts_with(kTemplateFolder);
}

bool is_of_tokenizer(std::string_view name) {
  static constexpr auto kStarts =
      std::to_array<std::string_view>({"tokenizer.", "tokenizer_config.", "tiktoken.", "vocab.",
                                       "merges.", "added_tokens.", "special_tokens_map."});
  return is_of_template(name) ||
         std::ranges::any_of(kStarts, [&](auto start) { return name.starts_with(start); });
}

// As peft saves one. Empty for any other folder.
std::optional<std::string> base_of_lone_adapter(FileSystem& files, const std::string& folder) {
  const std::string settings(kAdapterConfigName);
  if (!files.status(join_path(folder, settings)) || has_own_weights(files, folder)) {
    return std::nullopt;
  }
  const std::unique_ptr<InputFile> input = open_input(files, kApartFromModel, folder, settings);
  const Json json = read_json(kConfigLimit, *input);
  const std::string& name = json["base_model_name_or_path"].text();
  if (name.empty()) return std::nullopt;
  std::string base;
  try {
    base = locate_model(files, name).path;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
  }
  if (base.empty() || !is_folder(files, base) || files.status(join_path(base, settings))) {
    fail_input(
        "{}: is an adapter for \"{}\", and that base alone is not on this machine; download it, or "
        "write its folder as \"base_model_name_or_path\" there",
        input->path, name);
  }
  const std::string& revision = json["revision"].text();
  if (!revision.empty() && revision != "main" && base != name && file_name(base) != revision) {
    fail_input(
        "{}: is an adapter for the revision \"{}\" of \"{}\", which need not be the cache's main "
        "one; write that revision's folder as \"base_model_name_or_path\" there",
        input->path, revision, name);
  }
  return base;
}

// transformers uses the base's file, and the adapter's may have been saved with any defaults.
void refuse_lost_end_tokens(FileSystem& files, const Checkpoint& checkpoint) {
  const std::string name = "generation_config.json";
  const InputFile* own = checkpoint.companion(name);
  const bool has_file = files.status(join_path(checkpoint.folder(), name)).has_value();
  const std::string base_name = has_file ? name : std::string(kConfigName);
  if (own == nullptr || !files.status(join_path(checkpoint.folder(), base_name))) return;
  const auto base = open_input(files, kApartFromModel, checkpoint.folder(), base_name);
  const Json kept = read_json(kConfigLimit, *own);
  const Json given = read_json(kConfigLimit, *base);
  const auto values_of = [](const Json& listed) {
    std::set<std::string> values;
    if (!listed.is_null() && !listed.is_array()) values.insert(JsonWriter().value(listed).finish());
    for (const Json& item : listed.items()) values.insert(JsonWriter().value(item).finish());
    return values;
  };
  for (const char* key : {"eos_token_id", "suppress_tokens", "stop_strings", "bad_words_ids"}) {
    if (std::ranges::includes(values_of(kept[key]), values_of(given[key]))) continue;
    fail_input("{}: lacks a value of \"{}\" that {} has; add it, or delete the adapter's file",
               own->path, key, base->path);
  }
}

// People take these out of the shards, and leave the index as it was.
bool is_never_loaded(std::string_view name, const Json& config) {
  static constexpr auto kStarts = std::to_array<std::string_view>(
      {"mtp.", "v_head.", "value_head.", "score.", "multiple_choice_head."});
  static constexpr auto kEndings = std::to_array<std::string_view>(
      {"inv_freq", "_cached", ".position_ids", ".attn.bias", ".masked_bias", "._extra_state",
       ".q_scale", ".k_scale", ".v_scale", ".kv_scale"});
  const Json& classes = config["architectures"];
  const bool scores = !classes.items().empty() && !classes.items()[0].text().ends_with("LM") &&
                      !classes.items()[0].text().ends_with("LMHeadModel");
  if (std::ranges::any_of(kEndings, [&](auto end) { return name.ends_with(end); }) ||
      std::ranges::any_of(kStarts, [&](auto start) {
        return name.starts_with(start) && (start == "mtp." || !scores);
      })) {
    return true;
  }
  constexpr std::string_view kLayers = "model.layers.";
  uint64_t layer = 0;
  if (!name.starts_with(kLayers)) return false;
  std::from_chars(name.begin() + kLayers.size(), name.end(), layer);
  return layer >= config["num_hidden_layers"].count().value_or(UINT64_MAX);
}

// The two were compared before either shard was consumed.
bool is_copy_in_another_shard(const StoredTensor& one, const StoredTensor& other) {
  const InputFile& file = *one.data.input;
  const InputFile& other_file = *other.data.input;
  if (&file == &other_file || one.dtype != other.dtype || one.shape != other.shape) return false;
  if (file.status.is_consumed || other_file.status.is_consumed) return true;
  std::vector<uint8_t> bytes;
  std::vector<uint8_t> other_bytes;
  for (uint64_t at = 0; at < one.data.size_bytes && bytes == other_bytes; at += kMiB) {
    bytes.resize(std::min(kMiB, one.data.size_bytes - at));
    other_bytes.resize(bytes.size());
    file.file->read(one.data.offset_bytes + at, bytes);
    other_file.file->read(other.data.offset_bytes + at, other_bytes);
  }
  return bytes == other_bytes;
}

}  // namespace

Checkpoint::Checkpoint(FileSystem& files, const std::string& path) {
  const bool names_folder = is_folder(files, path);
  folder_ = names_folder ? path : parent_path(path);
  if (std::optional<std::string> base =
          names_folder ? base_of_lone_adapter(files, path) : std::nullopt) {
    adapter_folder_ = std::exchange(folder_, std::move(*base));
  }
  open_config(files);
  const std::string entry = names_folder ? choose_entry(files) : file_name(path);
  if (entry.ends_with(".json")) {
    open_indexed(files, entry);
  } else {
    open_shards(files, folder_, {entry});
  }
  const size_t of = entry.rfind("-of-");
  is_partial_ = of != std::string::npos && std::strtoul(&entry[of + 4], nullptr, 10) > 1;
  open_adapter(files);
}

Checkpoint::Checkpoint(FileSystem& files, std::string meta_folder, std::string tensor_folder)
    : folder_(std::move(meta_folder)), tensor_folder_(std::move(tensor_folder)) {
  open_config(files);
  inventory_ = companion(kInventoryName);
  if (inventory_ == nullptr) {
    fail_input("{}: lacks {} or {}; name the folder that \"kconv extract --out-meta\" wrote",
               folder_, kConfigName, kInventoryName);
  }
  tensors_ = read_inventory(*inventory_);
  const std::vector<std::string> names = sorted_names(files, tensor_folder_);
  for (StoredTensor& tensor : tensors_) {
    if (!std::ranges::binary_search(names, tensor.name)) continue;
    const InputFile& input = add_input(files, inputs_, tensor_folder_, tensor.name);
    if (input.status.size_bytes != tensor.data.size_bytes) {
      fail_input("{}: has {} bytes, expected {}; extract the resident tensors again", input.path,
                 input.status.size_bytes, tensor.data.size_bytes);
    }
    tensor.data = {&input, 0, tensor.data.size_bytes};
    shards_.push_back(&input);
  }
  index_names();
}

void Checkpoint::open_config(FileSystem& files) {
  // Without a config the folder could be anything, and its other files are none of our business.
  const std::string& folder =
      files.status(join_path(own_folder(), kConfigName)) ? own_folder() : folder_;
  if (!files.status(join_path(folder, kConfigName))) return;
  const InputFile& input = add_input(files, inputs_, folder, std::string(kConfigName));
  config_ = read_json(kConfigLimit, input);
  if (!config_["configuration_files"].items().empty()) {
    fail_input(
        "{}: \"configuration_files\" makes the config depend on transformers' version; put the "
        "one that you want in its place, without that key",
        input.path);
  }
  open_companions(files);
}

std::string Checkpoint::choose_entry(FileSystem& files) {
  const std::string& named = config_["transformers_weights"].text();
  const bool is_usable = named.size() <= kNameLimit.most && stays_inside(named);
  if (is_usable && files.status(join_path(folder_, named))) return named;
  return find_entry(files, folder_, "");
}

// The index is parsed twice rather than kept: for the largest models it has half a million entries.
// As in transformers, it only chooses the shards, and every tensor that they hold counts.
void Checkpoint::open_indexed(FileSystem& files, const std::string& index_name) {
  const InputFile& index = add_input(files, inputs_, folder_, index_name);
  const std::string text = read_within(kJsonFileLimit, *index.file, index.path);
  open_shards(files, folder_, shards_in_index(text, index.path));
  // Trainers write the index, and then leave out a tensor that another shares. transformers 4 left
  // this key out where it was true.
  constexpr std::string_view kTies = "tie_word_embeddings";
  const bool is_tied =
      config()[kTies].boolean().value_or(config()["text_config"][kTies].boolean().value_or(true));
  Json::parse_members(
      text, index.path, "weight_map", [&](std::string_view name, const Json& shard) {
        const bool is_embedding =
            name.ends_with("embed_tokens.weight") || name.ends_with("wte.weight");
        const bool has_twin =
            name.ends_with("lm_head.weight") || (is_embedding && find("lm_head.weight") != nullptr);
        if (find(name) != nullptr || (is_tied && has_twin) || is_never_loaded(name, config())) {
          return;
        }
        fail_input(
            "{}: lacks tensor \"{}\", which the index places there; download both from the same "
            "revision",
            join_path(folder_, shard.text()), name);
      });
}

void Checkpoint::open_adapter(FileSystem& files) {
  const std::string settings(kAdapterConfigName);
  if (companion(settings) == nullptr && files.status(join_path(own_folder(), settings))) {
    companions_.push_back(&add_input(files, inputs_, own_folder(), settings));
  }
  const auto is_adapter = [](const InputFile* shard) { return shard->name == kAdapterName; };
  if (std::ranges::any_of(shards_, is_adapter)) return;
  for (const std::string_view name : {kAdapterName, kPickledAdapterName}) {
    if (!files.status(join_path(own_folder(), name))) continue;
    open_shards(files, own_folder(), {std::string(name)});
    adapter_ = shards_.back();
    if (!has_base_elsewhere()) refuse_adapter_of_another_base(files, *this);
    return;
  }
}

void Checkpoint::open_shards(FileSystem& files, const std::string& folder,
                             const std::vector<std::string>& names) {
  expect_shards(files, folder, names);
  for (const std::string& name : names) {
    shards_.push_back(&add_input(files, inputs_, folder, name));
    read_safetensors_header(*shards_.back(), tensors_);
  }
  index_names();
}

void Checkpoint::index_names() {
  by_name_.clear();
  by_name_.reserve(tensors_.size());
  for (const StoredTensor& tensor : tensors_) by_name_.push_back(&tensor);
  std::stable_sort(by_name_.begin(), by_name_.end(),
                   [](const StoredTensor* a, const StoredTensor* b) { return a->name < b->name; });
  std::vector<bool> is_repeat(tensors_.size());
  for (size_t i = 1; i < by_name_.size(); ++i) {
    const StoredTensor& tensor = *by_name_[i];
    const StoredTensor& first = *by_name_[i - 1];
    if (tensor.name != first.name) continue;
    if (!is_copy_in_another_shard(tensor, first)) {
      fail_input("{}: holds tensor \"{}\", which is also in {}; download the model again",
                 tensor.data.input->path, tensor.name, first.data.input->name);
    }
    is_repeat[&tensor - tensors_.data()] = true;
  }
  if (std::ranges::count(is_repeat, true) == 0) return;
  std::vector<StoredTensor> all = std::exchange(tensors_, {});
  for (size_t i = 0; i < all.size(); ++i) {
    if (!is_repeat[i]) tensors_.push_back(std::move(all[i]));
  }
  index_names();
}

void Checkpoint::open_companions_in(FileSystem& files, const std::string& folder,
                                    bool (*is_superseded)(std::string_view name)) {
  const auto add = [&](const std::string& name) {
    const std::optional<FileStatus> status = files.status(join_path(folder, name));
    const bool is_replaced =
        companion(name) != nullptr || (is_superseded != nullptr && is_superseded(name));
    // peft's own card says nothing of the licence.
    if (folder == adapter_folder_ && name == "README.md" && status && status->is_regular &&
        !read_model_card(*files.open(join_path(folder, name), Access::kRead)).contains("license")) {
      return;
    }
    if (status && status->is_regular && is_companion(file_name(name)) && !is_replaced) {
      companions_.push_back(&add_input(files, inputs_, folder, name));
    }
  };
  for (const std::string& name : sorted_names(files, folder)) {
    add(name);
    if (is_processors_folder(files, folder, name)) open_module_folder(files, folder, name, 1);
    if (name != kTemplateFolder) continue;
    for (const std::string& inner : sorted_names(files, join_path(folder, name))) {
      add(join_path(name, inner));
    }
  }
}

// A tokenizer that was saved with an adapter replaces the whole of the base's, and a template all
// of its templates.
void Checkpoint::open_companions(FileSystem& files) {
  if (has_base_elsewhere()) {
    open_companions_in(files, adapter_folder_, nullptr);
    refuse_lost_end_tokens(files, *this);
  }
  const bool has_tokenizer = std::ranges::any_of(
      std::array{"tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json"},
      [&](const char* name) { return companion(name) != nullptr; });
  const bool has_template = companion("chat_template.jinja") != nullptr ||
                            companion("chat_template.json") != nullptr ||
                            !companion_json("tokenizer_config.json")["chat_template"].is_null();
  open_companions_in(files, folder_,
                     has_tokenizer ? is_of_tokenizer : (has_template ? is_of_template : nullptr));
  const Json modules = companion_json(kModuleListName);
  for (const Json& module : modules.items()) {
    const std::string& name = module["path"].text();
    if (!name.empty() && is_plain_path(name)) {
      open_module_folder(files, parent_path(companion(kModuleListName)->path), name, 1);
    }
  }
}

// Every file is taken, since a module such as Dense has weights. A Router has modules within it.
void Checkpoint::open_module_folder(FileSystem& files, const std::string& folder,
                                    const std::string& name, int levels_left) {
  if (!is_folder(files, join_path(folder, name))) return;
  for (const std::string& entry : sorted_names(files, join_path(folder, name))) {
    const std::string inner = join_path(name, entry);
    const std::optional<FileStatus> status = files.status(join_path(folder, inner));
    if (!status || entry.starts_with('.') || companion(inner) != nullptr) continue;
    if (status->is_regular) companions_.push_back(&add_input(files, inputs_, folder, inner));
    if (levels_left > 0) open_module_folder(files, folder, inner, levels_left - 1);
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
  if (input == nullptr) return {};
  return (name == kModuleListName ? read_json_list : read_json)(kJsonFileLimit, *input);
}

}  // namespace kconv
