#include "formats/checkpoint_index.h"

#include <algorithm>
#include <set>

#include "formats/io/path.h"
#include "formats/io/stream_buffer.h"
#include "formats/limits.h"
#include "formats/safetensors.h"
#include "quant/error.h"

namespace kconv {
namespace {

class ContentComparer {
 public:
  bool are_same(const StoredTensor& a, const StoredTensor& b) const {
    if (a.dtype != b.dtype || a.shape != b.shape) return false;
    for (uint64_t at = 0; at < a.data.size_bytes; at += kStepBytes) {
      const uint64_t size_bytes = std::min(kStepBytes, a.data.size_bytes - at);
      if (text_of(load(a.data.part(at, size_bytes), first_)) !=
          text_of(load(b.data.part(at, size_bytes), second_))) {
        return false;
      }
    }
    return true;
  }

 private:
  static constexpr uint64_t kStepBytes = 2 * kMiB;

  static Bytes load(const Extent& extent, const StreamBuffer& buffer) {
    const MutableBytes bytes = buffer.for_transfer(extent.offset_bytes, extent.size_bytes);
    extent.input->file->stream_in(extent.offset_bytes, bytes);
    return bytes;
  }

  StreamBuffer first_{kStepBytes + kStreamAlignment};
  StreamBuffer second_{kStepBytes + kStreamAlignment};
};

std::vector<std::string> shards_of(FileSystem& files, const std::string& folder,
                                   const std::string& index_name) {
  InputFiles inputs;
  const InputFile& index = add_input(files, inputs, folder, index_name);
  return shards_in_index(read_within(kJsonFileLimit, *index.file, index.path), index.path);
}

}  // namespace

std::vector<std::string> shards_in_index(std::string_view text, const std::string& origin) {
  std::set<std::string> names;
  Json::parse_members(text, origin, "weight_map", [&](std::string_view name, const Json& shard) {
    if (!shard.is_string() || !stays_inside(shard.text())) {
      fail_input(
          "{}: tensor \"{}\" does not name a shard inside the folder; download the index again",
          origin, name);
    }
    kNameLimit.check(shard.text().size(), origin);
    names.insert(shard.text());
    kShardLimit.check(names.size(), origin);
  });
  if (names.empty()) {
    fail_input("{}: has no \"weight_map\" of tensors; name the model's index or its folder",
               origin);
  }
  return {names.begin(), names.end()};
}

bool is_one_of_shards(FileSystem& files, const std::string& folder, const std::string& single_name,
                      const std::string& index_name) {
  const std::vector<std::string> names = shards_of(files, folder, index_name);
  return names.size() > 1 && std::ranges::binary_search(names, single_name) &&
         std::ranges::all_of(names, [&](const std::string& name) {
           return files.status(join_path(folder, name)).has_value();
         });
}

void expect_agreement(FileSystem& files, const std::string& folder, const std::string& single_name,
                      const std::string& index_name) {
  InputFiles inputs;
  const InputFile& single = add_input(files, inputs, folder, single_name);
  // The job that deleted it has compared it.
  if (single.status.is_consumed) return;
  std::vector<StoredTensor> own;
  read_safetensors_header(single, own);
  std::ranges::sort(own, {}, &StoredTensor::name);

  const ContentComparer comparer;
  for (const std::string& name : shards_of(files, folder, index_name)) {
    const std::optional<FileStatus> status = files.status(join_path(folder, name));
    if (name == single_name || !status || status->is_consumed) continue;
    const std::unique_ptr<InputFile> shard = open_input(files, kApartFromModel, folder, name);
    std::vector<StoredTensor> tensors;
    read_safetensors_header(*shard, tensors);
    for (const StoredTensor& tensor : tensors) {
      const auto twin = std::ranges::lower_bound(own, tensor.name, {}, &StoredTensor::name);
      if (twin != own.end() && twin->name == tensor.name && comparer.are_same(*twin, tensor)) {
        continue;
      }
      fail_input(
          "{}: differs in tensor \"{}\" from the shards of {}, so one of them is stale; delete "
          "that one, or name the other in place of the folder",
          single.path, tensor.name, index_name);
    }
  }
}

}  // namespace kconv
