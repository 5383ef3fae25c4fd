// What a GGUF tensor is for, going by its name, as far as that decides its type.
#pragma once

#include <optional>
#include <string_view>

#include "convert/graph/tensor.h"

namespace kconv {

enum class Role : uint8_t {
  kOutput,
  kEmbedding,
  kQuery,
  kKey,
  kValue,  // also where it is fused with the keys or queries
  kAttentionOutput,
  kGate,  // these three whether dense, routed or shared
  kUp,
  kDown,
  kOther,
};

Role role_of(std::string_view name);
bool is_routed_expert(std::string_view name);

// "blk.7.ffn_down.weight" has layer 7 and the rest "ffn_down.weight".
struct LayerName {
  explicit LayerName(std::string_view name);

  std::optional<uint64_t> layer;
  std::string_view rest;
};

// Engines compute with these in F32 only, or they are too small and sensitive to be worth less.
bool stays_f32(const NamedTensor& named);

// False for what llama-quantize always leaves as it is, and for types that hold no weights.
bool is_quantizable(const NamedTensor& named, std::string_view architecture);
// Whether every mix of blocks gives the tensor Q8_0.
bool needs_q8_0(std::string_view name, std::string_view architecture);

}  // namespace kconv
