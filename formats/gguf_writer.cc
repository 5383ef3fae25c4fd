#include "formats/gguf.h"
#include "quant/error.h"

namespace kconv {

SplitName SplitName::of(std::string_view whole, uint32_t number, uint32_t count) {
  if (whole.ends_with(".gguf")) whole.remove_suffix(5);
  return {std::string(whole), number, count};
}

std::string SplitName::path() const {
  return fmt::format("{}-{:05}-of-{:05}.gguf", prefix, number, count);
}

void set_split_keys(GgufMetadata& metadata, size_t index, size_t count, size_t tensor_count) {
  remove_layout_keys(metadata);
  metadata.set_u16("split.no", static_cast<uint16_t>(index));
  metadata.set_u16("split.count", static_cast<uint16_t>(count));
  metadata.set_i32("split.tensors.count", static_cast<int32_t>(tensor_count));
}

bool is_layout_key(std::string_view key) {
  return key == "general.alignment" || key == "split.no" || key == "split.count" ||
         key == "split.tensors.count";
}

void remove_layout_keys(GgufMetadata& metadata) { metadata.remove_if(is_layout_key); }

std::string gguf_header(const GgufMetadata& metadata, std::span<const GgufTensor> tensors) {
  std::string header(kGgufMagic);
  append_scalar(header, uint32_t{3});
  append_scalar(header, uint64_t{tensors.size()});
  append_scalar(header, uint64_t{metadata.entries().size()});
  for (const GgufMetadata::Entry& entry : metadata.entries()) {
    append_string(header, entry.key);
    append_scalar(header, static_cast<uint32_t>(entry.type));
    header += entry.encoded;
  }
  uint64_t offset = 0;
  for (const GgufTensor& tensor : tensors) {
    require(tensor.shape.back() % tensor.codec->block_weights == 0);
    append_string(header, tensor.name);
    append_scalar(header, static_cast<uint32_t>(tensor.shape.size()));
    for (auto size = tensor.shape.rbegin(); size != tensor.shape.rend(); ++size) {
      append_scalar(header, *size);
    }
    append_scalar(header, tensor.codec->gguf_id);
    append_scalar(header, offset);
    offset += round_up(tensor.size_bytes(), kGgufAlignment);
  }
  header.resize(round_up(header.size(), kGgufAlignment), '\0');
  return header;
}

}  // namespace kconv
