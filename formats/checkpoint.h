#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/checkpoint_entry.h"
#include "formats/io/input_file.h"
#include "formats/json.h"
#include "formats/transposer.h"

namespace kconv {

// A Hugging Face checkpoint, with every header read and checked against the index. Immutable, and
// so safe to share between threads. What it hands out lives as long as it does.
class Checkpoint {
 public:
  // `path` is a folder, a safetensors file or an index. A folder with only an adapter stands for
  // that on its base, whose folder() it has.
  Checkpoint(FileSystem& files, const std::string& path);
  // What "extract --out-meta --out-resident" kept of one. Each tensor that has a file in
  // `tensor_folder` is a shard of its own, and the others have no data.
  Checkpoint(FileSystem& files, std::string meta_folder, std::string tensor_folder);
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;

  const std::string& folder() const { return folder_; }
  bool has_base_elsewhere() const { return !adapter_folder_.empty(); }
  // The one that the user named.
  const std::string& own_folder() const { return has_base_elsewhere() ? adapter_folder_ : folder_; }
  // Null if there is no config.json.
  const Json& config() const { return config_; }
  // By shard name, then in header order.
  const std::vector<StoredTensor>& tensors() const { return tensors_; }
  const StoredTensor* find(std::string_view name) const;
  bool has_data(const Extent& extent) const { return extent.input != inventory_; }
  // Empty for a checkpoint in shards.
  const std::string& tensor_folder() const { return tensor_folder_; }

  // Shards, index, config and companions.
  const InputFiles& inputs() const { return inputs_; }
  const std::vector<const InputFile*>& shards() const { return shards_; }
  // The last of the shards if it is a PEFT adapter's file, or else null.
  const InputFile* adapter() const { return adapter_; }
  // The small files that belong with the weights: tokenizer, templates, code, licence, and those of
  // sentence-transformers' modules, such as "1_Pooling/config.json".
  const std::vector<const InputFile*>& companions() const { return companions_; }
  const InputFile* companion(std::string_view name) const;
  // Null if there is no such companion.
  Json companion_json(std::string_view name) const;

  Transposer& transposer() const { return transposer_; }
  // Whether the file that was named is one shard of several.
  bool is_partial() const { return is_partial_; }

 private:
  std::string choose_entry(FileSystem& files);
  void open_indexed(FileSystem& files, const std::string& index_name);
  void open_shards(FileSystem& files, const std::string& folder,
                   const std::vector<std::string>& names);
  void open_adapter(FileSystem& files);
  void open_config(FileSystem& files);
  void open_companions(FileSystem& files);
  void open_companions_in(FileSystem& files, const std::string& folder,
                          bool (*is_superseded)(std::string_view name));
  void open_module_folder(FileSystem& files, const std::string& folder, const std::string& name,
                          int levels_left);
  void index_names();

  std::string folder_;
  std::string adapter_folder_;  // empty unless it is another
  std::string tensor_folder_;
  const InputFile* inventory_ = nullptr;
  const InputFile* adapter_ = nullptr;
  Json config_;
  InputFiles inputs_;
  std::vector<const InputFile*> shards_;
  std::vector<const InputFile*> companions_;
  std::vector<StoredTensor> tensors_;
  std::vector<const StoredTensor*> by_name_;
  bool is_partial_ = false;
  mutable Transposer transposer_;
};

}  // namespace kconv
