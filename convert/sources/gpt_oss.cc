// gpt-oss's MXFP4: all of a layer's experts in one tensor, which transformers wants transposed.
#include "convert/sources/encoding.h"
#include "convert/text.h"
#include "quant/nibble_planes.h"

namespace kconv {
namespace {

void claim_experts(const StoredTensor& codes, const std::string& name, char separator,
                   Claims& claims) {
  const Shape& stored = codes.shape;
  if (!has_dtype(codes, "U8") || stored.size() != 4 || stored[3] != kRunCodeBytes ||
      codes.data.size_bytes == 0) {
    refuse_tensor(codes, "is not a run of matrices of MXFP4 blocks");
  }
  const StoredTensor& scales = claims.get(codes, name + separator + "scales");
  expect_tensor(scales, "U8 F8_E8M0", {stored[0], stored[1], stored[2]});
  const uint64_t inputs = stored[2] * kRunWeights;
  Coding coding{{stored[0], stored[1], inputs}, CodeKind::kE2M1, {&codes, 4}};
  coding.scales = &scales;
  coding.block_columns = kRunWeights;
  // OpenAI's own layout, with a dot, is read by code that wants the matrices as they are stored.
  if (separator == '_') {
    Transposer& transposer = claims.checkpoint.transposer();
    std::swap(coding.shape[1], coding.shape[2]);
    std::swap(coding.block_rows, coding.block_columns);
    coding.codes = {&transposer.transposed(codes, {stored[1], inputs / 2}), 4,
                    Fields::Order::kDownColumns};
    coding.scales = &transposer.transposed(scales, scales.shape);
  }
  claims.add(name, codes, std::move(coding));
}

void claim_gpt_oss(const ModelConfig& /*settings*/, Claims& claims) {
  for (const StoredTensor& tensor : claims.checkpoint.tensors()) {
    for (const std::string_view ending : {"_blocks", ".blocks"}) {
      const std::string name = stem_of(tensor.name, ending);
      if (!name.empty()) claim_experts(tensor, name, ending[0], claims);
    }
  }
}

}  // namespace

const SourceEncoding kGptOss{"mxfp4", "", "", claim_gpt_oss};

}  // namespace kconv
