#include "formats/inventory.h"

#include <algorithm>

#include "formats/limits.h"

namespace kconv {

std::vector<std::string> inventory_of(const Checkpoint& checkpoint) {
  std::vector<std::string> parts;
  JsonWriter json = JsonWriter::like_python();
  json.begin_object();
  for (std::span rest = checkpoint.tensors(); !rest.empty();) {
    const InputFile* shard = rest.front().data.input;
    const std::span own(rest.begin(), std::ranges::find_if(rest, [&](const StoredTensor& tensor) {
                          return tensor.data.input != shard;
                        }));
    uint64_t data_start = UINT64_MAX;
    for (const StoredTensor& tensor : own) {
      data_start = std::min(data_start, tensor.data.offset_bytes);
    }
    for (const StoredTensor& tensor : own) {
      json.key(tensor.name).begin_object().member("dtype", tensor.dtype->name);
      json.member("shape", tensor.shape);
      json.member("offsets", std::array{tensor.data.offset_bytes - data_start,
                                        tensor.data.end_bytes() - data_start});
      json.member("shard", shard->name).member("hlen", data_start - sizeof(uint64_t)).end();
    }
    parts.emplace_back(json.take()).shrink_to_fit();
    rest = rest.subspan(own.size());
  }
  parts.push_back(json.finish());
  return parts;
}

std::vector<StoredTensor> read_inventory(const InputFile& input) {
  std::vector<StoredTensor> tensors;
  Json::parse_members(read_within(kJsonFileLimit, *input.file, input.path), input.path, "",
                      [&](std::string_view name, const Json& entry) {
                        kTensorLimit.check(tensors.size() + 1, input.path);
                        tensors.push_back(parse_tensor_entry(input, 0, name, entry, "offsets"));
                      });
  return tensors;
}

}  // namespace kconv
