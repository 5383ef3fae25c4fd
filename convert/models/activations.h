#pragma once

#include <set>

#include "convert/models/architecture.h"

namespace kconv {

inline constexpr std::string_view kListedTensorsKey = "general.tensor_extra.name";
inline constexpr std::string_view kWideInputsKey = "general.tensor_extra.prec_a4";  // false if so

// On some GPUs llama.cpp rounds the inputs of NVFP4 matrices to 4 bits. This adds the keys that
// forbid that, unless the checkpoint was calibrated for it.
void describe_activations(const Checkpoint& checkpoint, std::span<const NamedTensor> tensors,
                          GgufMetadata& metadata);
// Whether the second key has a flag for each name in the first, as llama.cpp demands.
bool has_flag_for_each_tensor(const GgufMetadata& metadata);
std::set<std::string_view> tensors_with_wide_inputs(const GgufMetadata& metadata);

}  // namespace kconv
