// E4M3 with a scale for each block, as in DeepSeek V3, or for each row or matrix; and DeepSeek V4's
// mixture of that and MXFP4.
#include "convert/graph/packed.h"
#include "convert/sources/encoding.h"
#include "convert/text.h"
#include "formats/letter_case.h"
#include "quant/nibble_planes.h"

namespace kconv {
namespace {

const StoredTensor& find_scales(const StoredTensor& codes, Claims& claims) {
  for (const std::string& name :
       {codes.name + "_scale_inv", codes.name + "_scale", codes.name + "_weight_scale",
        stem_of(codes.name, ".weight") + ".scale"}) {
    if (const StoredTensor* scales = claims.find(name)) return *scales;
  }
  refuse_tensor(codes, "has no weight_scale_inv or weight_scale");
}

void claim_fp4(const StoredTensor& codes, Claims& claims) {
  const StoredTensor& scales = find_scales(codes, claims);
  expect_matrix(codes, "I8 U8");
  if (codes.shape[1] % kRunCodeBytes != 0) refuse_tensor(codes, "has no whole groups of MXFP4");
  expect_tensor(scales, "F8_E8M0 U8", {codes.shape[0], codes.shape[1] / kRunCodeBytes});
  claims.add_planar(codes.name, codes, scales, packed_mxfp4(codes, scales));
}

Shape grid_of(Shape shape, const BlockSize& block) {
  shape[shape.size() - 2] = divide_up(shape[shape.size() - 2], block.first);
  shape.back() = divide_up(shape.back(), block.second);
  return shape;
}

// Empty unless there is one scale in all, or one for each matrix or for each row of a matrix.
std::optional<BlockSize> evident_block(const Shape& codes, const Shape& scales) {
  const uint64_t columns = codes.back();
  if (element_count(scales) == 1) return BlockSize(element_count(codes) / columns, columns);
  if (element_count(scales) != codes[0] || scales[0] != codes[0]) return std::nullopt;
  return BlockSize(codes.size() == 3 ? codes[1] : 1, columns);
}

void claim_fp8_model(const ModelConfig& settings, Claims& claims) {
  const auto check_words = [](const ModelConfig& holder) {
    for (const std::string_view key : {"fmt", "format", "checkpoint_format"}) {
      expect_setting(holder, key, "e4m3 float8_e4m3fn fp8");
    }
    expect_setting(holder, "data_type", "fp float fp8 fp8_sym block_fp8_sym");
    expect_setting(holder, "weight_scale_method", "tensor row block");
    expect_setting(holder, "weight_scale_semantics", "inverse");
  };
  check_words(settings);
  for (const std::string_view key : {"dynamic", "extra_config"}) {
    for (const Json& entry : settings[key].items()) {
      const ModelConfig exception(entry, settings.origin());
      expect_known_keys(
          exception,
          "bits data_type fmt format group_size sym weight_scale_method weight_scale_semantics");
      // Such a module stays floats.
      if (exception.size("bits", 1) < 16) check_words(exception);
    }
  }
  std::optional<BlockSize> block;
  if (settings.has("weight_block_size")) block = block_size_in(settings, "weight_block_size");
  // Only GPTQModel has this key. Elsewhere weight_scale_inv multiplies, despite its name.
  const bool divides = settings.has("weight_scale_semantics");
  const bool is_microscaled = lower_case(settings.text("quant_method", "")) == "mxfp8";
  const BlockSize usual = is_microscaled ? BlockSize(1, 32) : BlockSize(128, 128);
  for (const StoredTensor& tensor : claims.checkpoint.tensors()) {
    if (has_dtype(tensor, "F8_E4M3")) {
      claim_fp8(tensor, {block, usual, divides}, claims);
    } else if (has_dtype(tensor, "I8 U8") && tensor.name.ends_with(".weight")) {
      claim_fp4(tensor, claims);
    }
  }
}

// Its stacks of experts have their scales along axes that the shapes do not tell.
void claim_fbgemm(const ModelConfig& /*settings*/, Claims& claims) {
  for (const StoredTensor& tensor : claims.checkpoint.tensors()) {
    if (!has_dtype(tensor, "F8_E4M3")) continue;
    if (tensor.shape.size() == 3) refuse_feature(tensor, "is a stack of experts in fbgemm_fp8");
    claim_fp8(tensor, {}, claims);
  }
}

constexpr std::string_view kFp8Keys =
    "bits checkpoint_format data_type desc_act dynamic extra_config fmt format group_size sym "
    "weight_block_size "
    "weight_scale_method weight_scale_semantics";

}  // namespace

// A block's size is never worked out from the scales: edge blocks are short, which would mislead.
void claim_fp8(const StoredTensor& codes, const Fp8Scaling& scaling, Claims& claims) {
  const StoredTensor& scales = find_scales(codes, claims);
  if (codes.shape.size() != 3 || codes.data.size_bytes == 0) expect_matrix(codes, "F8_E4M3");
  const bool is_as_stated = scaling.stated && scales.shape == grid_of(codes.shape, *scaling.stated);
  const std::optional<BlockSize> evident =
      is_as_stated ? std::nullopt : evident_block(codes.shape, scales.shape);
  const BlockSize block = evident.value_or(scaling.stated.value_or(scaling.usual));
  expect_tensor(scales, "float F8_E8M0 U8", evident ? scales.shape : grid_of(codes.shape, block));
  claims.add(codes.name, codes,
             {.shape = codes.shape,
              .kind = CodeKind::kE4M3,
              .codes = {&codes},
              .scales = &scales,
              .block_rows = block.first,
              .block_columns = block.second,
              .has_inverse_scales = scaling.divides});
}

const SourceEncoding kFp8{"fp8", "", kFp8Keys, claim_fp8_model};
const SourceEncoding kMxfp8{"mxfp8", "", kFp8Keys, claim_fp8_model};
const SourceEncoding kFbgemmFp8{"fbgemm_fp8", "", "", claim_fbgemm};

}  // namespace kconv
