#include "convert/sources/weights.h"

#include <algorithm>
#include <numeric>

#include "convert/graph/leaves.h"
#include "convert/sources/encoding.h"
#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::array kSourceEncodings{&kCompressedTensors};

const SourceEncoding& encoding_for(const Json& settings, const std::string& origin) {
  const std::string& method = settings["quant_method"].text();
  for (const SourceEncoding* encoding : kSourceEncodings) {
    if (encoding->quant_method == method) return *encoding;
  }
  fail_input(
      "{}: the quantization method \"{}\" is not supported; use the model's BF16 or "
      "compressed-tensors release",
      origin, method);
}

// Passing such a tensor through would give a model that loads and is wrong.
void refuse_if_quantized(const StoredTensor& tensor) {
  static constexpr std::array<std::string_view, 8> kEndings{
      ".weight_packed",     ".weight_scale", ".weight_scale_inv", ".weight_scale_2",
      ".weight_zero_point", ".weight_g_idx", ".qweight",          "_proj_blocks"};
  const bool is_narrow_weight = tensor.name.ends_with(".weight") && tensor.dtype->bits <= 8;
  if (is_narrow_weight || std::any_of(kEndings.begin(), kEndings.end(),
                                      [&](auto ending) { return tensor.name.ends_with(ending); })) {
    fail_input(
        "{} ({}) is part of a quantized module that is incomplete or that config.json does "
        "not describe; download the whole model, with its own config",
        origin_of(tensor.name, tensor.data), tensor.dtype->name);
  }
}

}  // namespace

Weight Weight::plain(const StoredTensor& tensor) {
  const Codec* codec = tensor.dtype->codec;
  return {tensor.name,
          codec != nullptr ? stored_tensor(tensor.name, *codec, tensor.shape, tensor.data)
                           : kconv::stored_bytes(tensor.name, tensor.data),
          &tensor, tensor.dtype->name, tensor.data.size_bytes};
}

void count_dropped(std::vector<DroppedTensors>& dropped, std::string_view rule, uint64_t count) {
  for (DroppedTensors& earlier : dropped) {
    if (earlier.rule != rule) continue;
    earlier.count += count;
    return;
  }
  dropped.push_back({std::string(rule), count});
}

Weights::Weights(const Checkpoint& checkpoint) : checkpoint_(checkpoint) {
  Claims claims(checkpoint);
  if (const Json& settings = quantization_config(checkpoint.config()); !settings.is_null()) {
    const std::string origin = join_path(checkpoint.folder(), kConfigName);
    encoding_for(settings, origin).claim(settings, origin, claims);
  }
  all_ = std::move(claims.packed);
  dropped_ = std::move(claims.dropped);
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    if (claims.is_claimed(tensor)) continue;
    refuse_if_quantized(tensor);
    all_.push_back(Weight::plain(tensor));
  }
  std::sort(all_.begin(), all_.end(), [](const Weight& a, const Weight& b) {
    return std::tie(a.stored->data.input->index, a.stored->data.offset_bytes, a.name) <
           std::tie(b.stored->data.input->index, b.stored->data.offset_bytes, b.name);
  });
  by_name_.resize(all_.size());
  std::iota(by_name_.begin(), by_name_.end(), 0);
  std::sort(by_name_.begin(), by_name_.end(),
            [&](uint32_t a, uint32_t b) { return all_[a].name < all_[b].name; });
}

const Weight* Weights::find(std::string_view name) const {
  const auto found = std::lower_bound(
      by_name_.begin(), by_name_.end(), name,
      [&](uint32_t index, std::string_view key) { return all_[index].name < key; });
  return found != by_name_.end() && all_[*found].name == name ? &all_[*found] : nullptr;
}

const Json& quantization_config(const Json& config) {
  for (const Json* place :
       {&config["quantization_config"], &config["text_config"]["quantization_config"]}) {
    if (!place->is_null()) return *place;
  }
  return config["compression_config"];
}

uint64_t packed_module_bytes(const Json& config, const std::string& origin, uint64_t weights) {
  const Json& settings = quantization_config(config);
  if (settings.is_null()) {
    fail_input(
        "{}: has no quantization_config, and expert files hold packed weights; use the "
        "model's INT4 or MXFP4 release",
        origin);
  }
  const bool is_f32 =
      config["dtype"].text() == "float32" || config["torch_dtype"].text() == "float32";
  return encoding_for(settings, origin)
      .module_bytes(settings, origin, is_f32 ? kF32 : kBF16, weights);
}

}  // namespace kconv
