// The named choices of a type for each tensor of a GGUF.
#pragma once

#include <array>
#include <string_view>

#include "convert/models/architecture.h"

namespace kconv {

struct Mix {
  std::string_view name;
  uint32_t file_type;  // the value of general.file_type
  const Codec* base;   // null to keep each tensor's own values
  // For the values and the down projections of the layers that are most sensitive.
  const Codec* sensitive = nullptr;
};

inline constexpr std::array kMixes{
    Mix{"native", 0, nullptr},         Mix{"F32", 0, &kF32},   Mix{"F16", 1, &kF16},
    Mix{"BF16", 32, &kBF16},           Mix{"Q8_0", 7, &kQ8_0}, Mix{"Q4_0", 2, &kQ4_0},
    Mix{"Q4_K_M", 15, &kQ4_K, &kQ6_K},
};

// Ignores case, and knows Q4_K for Q4_K_M. An unknown name is a usage error.
const Mix& mix_named(std::string_view name);
std::string mix_names();

// Engines compute with these in F32 only, or they are too small and sensitive to be worth less.
bool stays_f32(const NamedTensor& named);

struct Recipe {
  std::vector<const Codec*> types;  // for each of the model's tensors
  uint32_t file_type;
  std::vector<std::string> notes;
};

// Gives the types that llama-quantize would. `is_pure` uses the base type wherever it fits.
Recipe choose_types(const Model& model, const Mix& mix, bool is_pure);

}  // namespace kconv
