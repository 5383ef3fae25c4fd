// The compressed-tensors library's symmetric INT4 and MXFP4. See docs/formats.md.
#include <algorithm>

#include "convert/graph/leaves.h"
#include "convert/graph/packed.h"
#include "convert/sources/encoding.h"
#include "quant/error.h"
#include "quant/nibble_planes.h"

namespace kconv {
namespace {

struct Scheme {
  NibbleKind kind;
  uint64_t group_weights;
  bool operator==(const Scheme&) const = default;
};

[[noreturn]] void refuse_setting(const std::string& origin, const std::string& what) {
  fail_input(
      "{}: compressed-tensors with {} is not supported; use the model's BF16, symmetric INT4 "
      "or MXFP4 release",
      origin, what);
}

Scheme read_scheme(const Json& weights, const std::string& format, const std::string& origin) {
  const bool is_mxfp4 = format == "mxfp4-pack-quantized";
  if (!is_mxfp4 && format != "pack-quantized") {
    refuse_setting(origin, fmt::format("the format \"{}\"", format));
  }
  if (const Json& bits = weights["num_bits"]; bits.number() != 4) {
    refuse_setting(origin,
                   "num_bits " + (bits.is_null() ? "8" : JsonWriter().value(bits).finish()));
  }
  if ((weights["type"].text() == "float") != is_mxfp4) {
    refuse_setting(origin, fmt::format("\"{}\" weights in this format", weights["type"].text()));
  }
  if (!weights["symmetric"].is_null() && weights["symmetric"].boolean() != true) {
    refuse_setting(origin, "zero points");
  }
  const std::string& order = weights["actorder"].text();
  if (order == "group" || order == "dynamic" || order == "true") {
    refuse_setting(origin, "reordered columns (g_idx)");
  }
  const std::string& strategy = weights["strategy"].text();
  if (!strategy.empty() && strategy != "group") {
    refuse_setting(origin, fmt::format("the strategy \"{}\"", strategy));
  }
  const uint64_t group = weights["group_size"].count().value_or(0);
  if (group == 0 || group % kRunWeights != 0 || (is_mxfp4 && group != kRunWeights)) {
    refuse_setting(origin, "group_size " + JsonWriter().value(weights["group_size"]).finish());
  }
  return {is_mxfp4 ? NibbleKind::kE2M1 : NibbleKind::kInt4, group};
}

std::vector<Scheme> read_schemes(const Json& settings, const std::string& origin) {
  if (!settings["transform_config"].items().empty()) refuse_setting(origin, "a transform_config");
  const std::string& sparsity = settings["sparsity_config"]["format"].text();
  if (!sparsity.empty() && sparsity != "dense") refuse_setting(origin, "sparse weights");
  std::vector<Scheme> schemes;
  for (const Json& group : settings["config_groups"].items()) {
    if (!group.is_object()) refuse_setting(origin, "a preset in place of a scheme");
    if (group["weights"].is_null()) continue;
    const Json& format = group["format"].is_null() ? settings["format"] : group["format"];
    schemes.push_back(read_scheme(group["weights"], format.text(), origin));
  }
  return schemes;
}

[[noreturn]] void refuse_tensor(const StoredTensor& tensor, std::string_view cause) {
  fail_input("{} ({} {}) {}; download the whole model again, with its own config",
             origin_of(tensor.name, tensor.data), tensor.dtype->name, to_string(tensor.shape),
             cause);
}

// The tensors say which scheme a module has. Targets cannot: they may name classes in model code.
Weight claim_module(const StoredTensor& codes, const std::string& weight_name,
                    const std::vector<Scheme>& schemes, Claims& claims) {
  const Checkpoint& checkpoint = claims.checkpoint;
  const StoredTensor* scales = checkpoint.find(weight_name + "_scale");
  const StoredTensor* stated_shape = checkpoint.find(weight_name + "_shape");
  if (scales == nullptr) refuse_tensor(codes, "has no weight_scale");
  if (checkpoint.find(weight_name) != nullptr) refuse_tensor(codes, "has an unpacked twin");

  const bool is_mxfp4 = codes.dtype->name == "U8";
  if ((!is_mxfp4 && codes.dtype->name != "I32") || codes.shape.size() != 2 ||
      codes.data.size_bytes == 0) {
    refuse_tensor(codes, "is not a matrix of packed codes");
  }
  const uint64_t columns = codes.shape[1] * codes.dtype->bits / 4;
  const bool has_scale_type = is_mxfp4
                                  ? scales->dtype->name == "U8" || scales->dtype->name == "F8_E8M0"
                                  : scales->dtype->codec != nullptr;
  const auto fits = [&](const Scheme& scheme) {
    return (scheme.kind == NibbleKind::kE2M1) == is_mxfp4 && columns % scheme.group_weights == 0 &&
           scales->shape == Shape{codes.shape[0], columns / scheme.group_weights};
  };
  if (!has_scale_type || std::none_of(schemes.begin(), schemes.end(), fits)) {
    refuse_tensor(*scales, fmt::format("does not suit {} by {} weights in any scheme of the config",
                                       codes.shape[0], columns));
  }
  if (stated_shape != nullptr) {
    const std::string_view dtype = stated_shape->dtype->name;
    if (stated_shape->shape != Shape{2} || (dtype != "I32" && dtype != "I64")) {
      refuse_tensor(*stated_shape, "is not a pair of integers");
    }
    claims.claim(*stated_shape);
  }
  claims.claim(codes);
  claims.claim(*scales);
  return {weight_name,
          is_mxfp4 ? packed_mxfp4(codes, *scales) : packed_int4(codes, *scales, stated_shape),
          &codes,
          is_mxfp4 ? "MXFP4" : "INT4",
          codes.data.size_bytes + scales->data.size_bytes,
          true,
          scales};
}

bool is_activation_parameter(std::string_view name) {
  static constexpr std::array<std::string_view, 9> kEndings{
      ".input_scale",  ".input_zero_point",  ".input_global_scale",
      ".output_scale", ".output_zero_point", ".output_global_scale",
      ".q_scale",      ".k_scale",           ".v_scale"};
  return std::any_of(kEndings.begin(), kEndings.end(),
                     [&](auto end) { return name.ends_with(end); });
}

void claim(const Json& settings, const std::string& origin, Claims& claims) {
  const std::vector<Scheme> schemes = read_schemes(settings, origin);
  for (const StoredTensor& tensor : claims.checkpoint.tensors()) {
    if (tensor.name.ends_with(".weight_packed")) {
      const std::string weight_name = tensor.name.substr(0, tensor.name.rfind('_'));
      claims.packed.push_back(claim_module(tensor, weight_name, schemes, claims));
    } else if (is_activation_parameter(tensor.name)) {
      claims.claim(tensor);
      count_dropped(claims.dropped, "activation quantization");
    }
  }
}

uint64_t module_bytes(const Json& settings, const std::string& origin, const Codec& model_type,
                      uint64_t weights) {
  const std::vector<Scheme> schemes = read_schemes(settings, origin);
  if (schemes.empty() ||
      std::count(schemes.begin(), schemes.end(), schemes[0]) != std::ssize(schemes)) {
    fail_input(
        "{}: does not give the experts one packing, so their files have no one size; use the "
        "model's own config",
        origin);
  }
  const uint64_t scale_bytes = schemes[0].kind == NibbleKind::kE2M1 ? 1 : model_type.block_bytes;
  return weights / 2 + weights / schemes[0].group_weights * scale_bytes;
}

}  // namespace

const SourceEncoding kCompressedTensors{"compressed-tensors", claim, module_bytes};

}  // namespace kconv
