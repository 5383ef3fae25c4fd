// Encoders of compressed-tensors' symmetric integers, which keep codes and scales in two tensors.
#pragma once

#include "quant/codec.h"

namespace kconv {

// Packed codes are offset binary, low bits first.
enum class CodeForm : uint8_t { kPackedNibbles, kPackedBytes, kSignedBytes };

constexpr unsigned bits_of(CodeForm form) { return form == CodeForm::kPackedNibbles ? 4 : 8; }

// Each of a pair makes the same search, and writes its own part of the result.
struct GroupCodecs {
  const Codec& codes;
  const Codec& scales;  // positive
};

// `group_weights` is 32, 64 or 128, and `scale_type` one of the floats.
GroupCodecs group_codecs(CodeForm form, unsigned group_weights, const Codec& scale_type);

}  // namespace kconv
