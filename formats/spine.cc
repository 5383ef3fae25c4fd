#include "formats/spine.h"

#include <algorithm>

#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::string_view kMxfp4Source = "deltafin-raw-v1";
constexpr std::string_view kInt4Source = "kconv-int4-v1";

std::string key_of(const GgufMetadata& metadata, std::string_view name) {
  return fmt::format("{}.{}", metadata.string("general.architecture"), name);
}

ExpertPacking read_packing(const GgufMetadata& metadata) {
  const std::string_view source = metadata.string(key_of(metadata, "experts.source"));
  if (source == kMxfp4Source) return {find_dtype("U8"), 32};
  if (source == kInt4Source) {
    const Dtype* type = find_dtype(metadata.string(key_of(metadata, "experts.scale_type")));
    const uint64_t group = metadata.count(key_of(metadata, "experts.group_size"));
    if (type != nullptr && type->codec != nullptr && group != 0 && group % 32 == 0) {
      return {type, group};
    }
  }
  fail_input("{}: has experts in a form that is not known (\"{}\"); upgrade kconv",
             metadata.origin(), source);
}

}  // namespace

void StoreKeys::write(GgufMetadata& metadata) const {
  const auto key = [&](std::string_view name) { return key_of(metadata, name); };
  metadata.set_string(key("experts.source"), packing.is_mxfp4() ? kMxfp4Source : kInt4Source);
  metadata.set_string(key("experts.primary_dir"), primary_folder);
  metadata.set_string(key("experts.dir_b"), second_folder);
  metadata.set_u64(key("experts.file_bytes"), file_bytes);
  if (packing.is_mxfp4()) return;
  metadata.set_string(key("experts.scale_type"), packing.scale_type->name);
  metadata.set_u32(key("experts.group_size"), static_cast<uint32_t>(packing.group_weights));
}

bool is_spine(const GgufMetadata& metadata) {
  return metadata.has("general.architecture") && metadata.has(key_of(metadata, "experts.source"));
}

bool is_virtual(std::string_view tensor_name) {
  return tensor_name.find("_exps.") != std::string_view::npos;
}

Spine::Spine(const GgufModel& model) {
  const GgufMetadata& metadata = model.metadata;
  const auto key = [&](std::string_view suffix) { return key_of(metadata, suffix); };
  const auto count = [&](std::string_view suffix) {
    return static_cast<uint32_t>(std::min<uint64_t>(metadata.count(key(suffix)), INT32_MAX));
  };
  name = metadata.string("general.name", "");
  keys = {read_packing(metadata), metadata.count(key("experts.file_bytes")),
          std::string(metadata.string(key("experts.primary_dir"))),
          std::string(metadata.string(key("experts.dir_b"), ""))};
  geometry = {count("leading_dense_block_count"), count("block_count"), count("expert_count"),
              keys.file_bytes};
  const bool is_latent = metadata.has(key("routed_latent_length"));
  gate_shape = {count("expert_feed_forward_length"),
                count(is_latent ? "routed_latent_length" : "embedding_length")};

  const uint64_t weights = gate_shape[0] * gate_shape[1];
  const auto divides = [&](uint64_t size) { return size % keys.packing.group_weights == 0; };
  if (!geometry.is_plausible() || !std::ranges::all_of(gate_shape, divides) ||
      3 * (weights / 2 + keys.packing.scale_bytes(weights)) != keys.file_bytes) {
    fail_input("{}: its keys disagree about the experts' number or size; write the spine again",
               metadata.origin());
  }
  for (const GgufTensor& tensor : model.tensors) {
    full_bytes = round_up(tensor.data.end_bytes(), kGgufAlignment);
    if (!is_virtual(tensor.name)) real_bytes = full_bytes;
  }
}

std::string compact_note(uint64_t real_bytes, uint64_t full_bytes) {
  JsonWriter json = JsonWriter::like_python();
  json.begin_object().member("real_bytes", real_bytes).member("sparse_bytes", full_bytes);
  return json.member("note", "run: truncate -s <sparse_bytes> <file> on the serving disk").finish();
}

}  // namespace kconv
