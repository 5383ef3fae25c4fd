// From a checkpoint's quantization settings to its packed weights. See docs/encodings.md.
#pragma once

#include "convert/sources/encoding.h"

namespace kconv {

// Claims every packed module, and drops the scales of activations. An input error if a setting is
// not supported, or if a tensor that belongs to a quantization is left over.
void claim_quantized(Claims& claims);

// Whether the tensor of this name is a scale or zero point for rounding activations or the cache.
bool is_for_activations(std::string_view name);

}  // namespace kconv
