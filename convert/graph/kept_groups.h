// A packed weight's own codes and scales, in the form of an INT8 or INT4 variant.
#pragma once

#include "convert/graph/tensor.h"
#include "quant/group_codes.h"

namespace kconv {

// Also yields both of group_codecs(), without a search. `source` must repack to blocks whose codes
// fit the form, and have one scale throughout each group.
TensorPtr kept_groups(TensorPtr source, CodeForm form, unsigned group_weights,
                      const Codec& scale_type);

}  // namespace kconv
