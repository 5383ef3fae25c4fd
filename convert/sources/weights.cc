#include "convert/sources/weights.h"

#include <algorithm>
#include <numeric>

#include "convert/graph/leaves.h"
#include "convert/sources/encoding.h"
#include "convert/text.h"
#include "formats/io/path.h"
#include "formats/letter_case.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::array kSourceEncodings{
    &kCompressedTensors, &kFp8, &kModelOpt, &kGptOss, &kGptq, &kAwq};

bool ends_with_any(std::string_view name, std::initializer_list<std::string_view> endings) {
  return std::ranges::any_of(endings,
                             [&](std::string_view ending) { return name.ends_with(ending); });
}

// `usual` is taken if the settings name no method.
const SourceEncoding& encoding_for(const ModelConfig& settings, std::string_view usual = "") {
  std::string method = lower_case(settings.text("quant_method", usual));
  if (method.empty() && settings.has("quant_algo")) method = kModelOpt.quant_method;
  std::string known;
  for (const SourceEncoding* encoding : kSourceEncodings) {
    if (encoding->quant_method == method) return *encoding;
    known += fmt::format(", {}", encoding->quant_method);
  }
  fail_input(
      "{}: {} is not supported; use the model's BF16 release, or one quantized with any of{}",
      settings.origin(),
      method.empty() ? "quantization with no \"quant_method\", such as MLX's,"
                     : fmt::format("the quantization method \"{}\"", method),
      known.substr(1));
}

// False if nothing describes any quantization.
bool claim_described(Claims& claims) {
  const Checkpoint& checkpoint = claims.checkpoint;
  if (const Json& json = quantization_config(checkpoint.config()); !json.is_null()) {
    const ModelConfig settings(json, join_path(checkpoint.folder(), kConfigName));
    encoding_for(settings).claim(settings, claims);
    return true;
  }
  for (const SourceEncoding* encoding : kSourceEncodings) {
    const InputFile* input = checkpoint.companion(encoding->settings_file);
    if (input == nullptr) continue;
    const Json json = checkpoint.companion_json(input->name);
    const ModelConfig settings(json, input->path);
    encoding_for(settings, encoding->quant_method).claim(settings, claims);
    return true;
  }
  return false;
}

void claim_all(Claims& claims) {
  if (!claim_described(claims)) {
    const auto is_of_variant = [](const InputFile* shard) {
      return contains(shard->name, ".int8");
    };
    if (std::ranges::any_of(claims.checkpoint.shards(), is_of_variant)) claim_int8_variant(claims);
    return;
  }
  for (const StoredTensor& tensor : claims.checkpoint.tensors()) {
    if (ends_with_any(tensor.name,
                      {".input_scale", ".input_zero_point", ".input_global_scale", ".output_scale",
                       ".output_zero_point", ".output_global_scale", ".activation_scale",
                       ".q_scale", ".k_scale", ".v_scale", ".kv_scale"})) {
      claims.drop(tensor, "activation quantization");
    }
  }
}

// Passing such a tensor through would give a model that loads and is wrong.
void refuse_if_quantized(const StoredTensor& tensor) {
  const bool is_narrow_weight =
      tensor.name.ends_with(".weight") && (tensor.dtype->bits <= 8 || has_dtype(tensor, "I32 U32"));
  if (is_narrow_weight ||
      ends_with_any(tensor.name,
                    {".weight_packed", ".weight_scale", "_scale_inv", ".weight_scale_2",
                     ".weight_global_scale", ".weight_zero_point", ".weight_g_idx", ".qweight",
                     ".qzeros", ".g_idx", "_proj_blocks", "_proj_scales", "_weight.blocks"})) {
    fail_input(
        "{} ({}) is part of a quantized module that is incomplete or that config.json does "
        "not describe; download the whole model, with its own config",
        origin_of(tensor.name, tensor.data), tensor.dtype->name);
  }
}

}  // namespace

std::span<const SourceEncoding* const> all_source_encodings() { return kSourceEncodings; }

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
  claims.notes = checkpoint.notes();
  claim_all(claims);
  notes_ = std::move(claims.notes);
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
  const ModelConfig settings(quantization_config(config), origin);
  const SourceEncoding* encoding = settings.json().is_null() ? nullptr : &encoding_for(settings);
  if (encoding == nullptr || encoding->module_bytes == nullptr) {
    fail_input(
        "{}: has {}, and expert files hold compressed-tensors' packed weights; use the model's "
        "INT4 or MXFP4 release, or \"kconv quantize\"",
        origin,
        encoding == nullptr
            ? "no quantization_config"
            : fmt::format("the quantization method \"{}\"", encoding->quant_method));
  }
  const bool is_f32 =
      config["dtype"].text() == "float32" || config["torch_dtype"].text() == "float32";
  return encoding->module_bytes(settings, is_f32 ? kF32 : kBF16, weights);
}

}  // namespace kconv
