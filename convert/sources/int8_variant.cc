// Symmetric INT8 in groups of 64, with no config to describe it. No reference decoder has been
// seen, so only a module that can be read in just one way is taken.
#include <map>

#include "convert/graph/leaves.h"
#include "convert/sources/encoding.h"
#include "convert/text.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr uint64_t kGroupWeights = 64;

bool is_scale_of(const StoredTensor& scales, const StoredTensor& codes) {
  const uint64_t rows = codes.shape[0];
  const uint64_t groups = divide_up(codes.shape[1], kGroupWeights);
  Shape shape = scales.shape;
  if (shape.size() > 1 && shape.back() == 1 && shape != Shape{rows, 1}) shape.pop_back();
  // A flat list could have groups that run from one row into the next.
  const bool is_flat = shape == Shape{rows * groups} && codes.shape[1] % kGroupWeights == 0;
  const std::string_view part = std::string_view(scales.name).substr(scales.name.rfind('.'));
  return has_dtype(scales, "float") && (shape == Shape{rows, groups} || is_flat) &&
         (part == ".scale" || part == ".scales" || part == ".weight_scale" ||
          part == ".weight_scales");
}

}  // namespace

void claim_int8_variant(Claims& claims) {
  std::map<std::string, std::vector<const StoredTensor*>> others;
  for (const StoredTensor& tensor : claims.checkpoint.tensors()) {
    const size_t dot = tensor.name.rfind('.');
    if (dot == std::string::npos || tensor.name.ends_with(".weight") ||
        tensor.name.ends_with(".bias")) {
      continue;
    }
    others[tensor.name.substr(0, dot)].push_back(&tensor);
  }
  for (const StoredTensor& codes : claims.checkpoint.tensors()) {
    if (!codes.name.ends_with(".weight") || !has_dtype(codes, "I8")) continue;
    expect_matrix(codes, "I8");
    const std::vector<const StoredTensor*>& found = others[stem_of(codes.name, ".weight")];
    if (found.size() != 1 || !is_scale_of(*found[0], codes)) {
      fail_input(
          "{} is I8, but does not have just one companion that is plainly a scale for each {} "
          "weights of a row; use the model's fp16 or BF16 variant",
          origin_of(codes.name, codes.data), kGroupWeights);
    }
    claims.add(codes.name, codes,
               {.shape = codes.shape,
                .kind = CodeKind::kSigned,
                .codes = {&codes},
                .scales = claims.find(found[0]->name),
                .block_columns = kGroupWeights});
  }
  if (claims.packed.empty()) return;
  claims.notes.emplace_back(
      "no config describes these INT8 weights; they are read as code times scale in groups of 64, "
      "which has not been checked against the model's own code");
}

}  // namespace kconv
