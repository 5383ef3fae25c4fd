// NVIDIA ModelOpt's NVFP4 and FP8. Its config_groups only imitate compressed-tensors', and are not
// read.
#include "convert/sources/encoding.h"

namespace kconv {
namespace {

// A module's weight is packed along its rows, and so is a stack of experts, unless it is stored as
// [experts, inputs, outputs], as Llama 4's is.
void claim_nvfp4(const StoredTensor& codes, uint64_t group, Claims& claims) {
  const bool is_stack = !codes.name.ends_with(".weight");
  if (!is_stack || codes.data.size_bytes == 0) expect_matrix(codes, "U8");
  const std::string scales_name = codes.name + (is_stack ? "_weight_scale" : "_scale");
  Coding coding{codes.shape, CodeKind::kE2M1WithOneZero, {&codes, 4}};
  coding.scales = &claims.get(codes, scales_name);
  coding.factor = &claims.get(codes, scales_name + "_2");
  const Shape& stored_grid = coding.scales->shape;
  const bool is_down = is_stack && stored_grid.size() == 3 && stored_grid[1] != codes.shape[1];
  const size_t axis = codes.shape.size() - (is_down ? 2 : 1);
  if (is_down) coding.codes.order = Fields::Order::kDownColumns;
  (is_down ? coding.block_rows : coding.block_columns) = group;
  coding.shape[axis] *= 2;
  Shape grid = coding.shape;
  grid[axis] = divide_up(grid[axis], group);
  expect_tensor(*coding.scales, "F8_E4M3", grid);
  expect_scalar(*coding.factor, "float");
  claims.add(codes.name, codes, std::move(coding));
}

void claim_model_opt(const ModelConfig& settings, Claims& claims) {
  constexpr std::string_view kAlgorithms =
      "nvfp4 w4a16_nvfp4 fp8 fp8_per_channel_per_token mixed_precision";
  expect_setting(settings, "quant_algo", kAlgorithms);
  for (const Json& entry : settings["quantized_layers"].items()) {
    const ModelConfig layer(entry, settings.origin());
    expect_setting(layer, "quant_algo", kAlgorithms);
    expect_known_keys(layer, "group_size quant_algo");
  }
  const uint64_t group = settings.size("group_size", 16);
  for (const StoredTensor& tensor : claims.checkpoint.tensors()) {
    const std::string& name = tensor.name;
    const bool is_weight =
        name.ends_with(".weight") || (name.ends_with("_proj") && tensor.shape.size() == 3);
    if (name.ends_with("pre_quant_scale")) refuse_feature(tensor, "scales a module's input");
    if (is_weight && has_dtype(tensor, "U8")) claim_nvfp4(tensor, group, claims);
    if (is_weight && has_dtype(tensor, "F8_E4M3")) claim_fp8(tensor, {}, claims);
  }
}

}  // namespace

const SourceEncoding kModelOpt{"modelopt", "hf_quant_config.json",
                               "config_groups group_size quant_algo quantized_layers",
                               claim_model_opt};

}  // namespace kconv
