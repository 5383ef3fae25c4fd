// E4M3 with a scale for each block, as in DeepSeek V3, and DeepSeek V4's mixture of that and MXFP4.
#include "convert/graph/packed.h"
#include "convert/sources/encoding.h"
#include "convert/text.h"
#include "formats/letter_case.h"
#include "quant/nibble_planes.h"

namespace kconv {
namespace {

// Despite its name, weight_scale_inv multiplies too.
const StoredTensor* find_scales(const StoredTensor& codes, Claims& claims) {
  for (const std::string& name : {codes.name + "_scale_inv", codes.name + "_scale",
                                  stem_of(codes.name, ".weight") + ".scale"}) {
    if (const StoredTensor* scales = claims.find(name)) return scales;
  }
  return nullptr;
}

void claim_fp4(const StoredTensor& codes, const StoredTensor& scales, Claims& claims) {
  expect_matrix(codes, "I8 U8");
  if (codes.shape[1] % kRunCodeBytes != 0) refuse_tensor(codes, "has no whole groups of MXFP4");
  expect_tensor(scales, "F8_E8M0 U8", {codes.shape[0], codes.shape[1] / kRunCodeBytes});
  claims.add_planar(codes.name, codes, scales, packed_mxfp4(codes, scales));
}

// The block size is never worked out from the scales: edge blocks are short, which would mislead.
void claim_fp8(const ModelConfig& settings, const StoredTensor& codes, const StoredTensor& scales,
               Claims& claims) {
  const size_t rank = codes.shape.size();
  const bool has_blocks = settings.has("weight_block_size");
  if (rank != 3 || !has_blocks || codes.data.size_bytes == 0) expect_matrix(codes, "F8_E4M3");
  Coding coding{codes.shape, CodeKind::kE4M3, {&codes}};
  coding.scales = &scales;
  std::tie(coding.block_rows, coding.block_columns) =
      has_blocks ? block_size_in(settings, "weight_block_size")
                 : std::pair(codes.shape[0], codes.shape[1]);
  Shape grid = codes.shape;
  grid[rank - 2] = divide_up(grid[rank - 2], coding.block_rows);
  grid[rank - 1] = divide_up(grid[rank - 1], coding.block_columns);
  constexpr std::string_view kScaleTypes = "float F8_E8M0 U8";
  has_blocks ? expect_tensor(scales, kScaleTypes, grid) : expect_scalar(scales, kScaleTypes);
  claims.add(codes.name, codes, std::move(coding));
}

void claim_fp8_model(const ModelConfig& settings, Claims& claims) {
  if (lower_case(settings.text("fmt", "e4m3")) != "e4m3") refuse_setting(settings, "fmt");
  for (const StoredTensor& tensor : claims.checkpoint.tensors()) {
    const bool is_fp8 = has_dtype(tensor, "F8_E4M3");
    if (!is_fp8 && !(has_dtype(tensor, "I8 U8") && tensor.name.ends_with(".weight"))) continue;
    const StoredTensor* scales = find_scales(tensor, claims);
    if (scales == nullptr) refuse_tensor(tensor, "has no weight_scale_inv");
    is_fp8 ? claim_fp8(settings, tensor, *scales, claims) : claim_fp4(tensor, *scales, claims);
  }
}

}  // namespace

const SourceEncoding kFp8{"fp8", "", claim_fp8_model};

}  // namespace kconv
