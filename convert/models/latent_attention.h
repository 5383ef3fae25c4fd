// Multi-head latent attention, as DeepSeek V3 and Kimi K2 and K3 have it.
#pragma once

#include "convert/models/decoder.h"

namespace kconv {

// Whether the matrix that expands the latent is in two halves, as llama.cpp now has it, or whole,
// as in the checkpoint and in older GGUFs.
enum class LatentLayout : uint8_t { kSplit, kUnsplit };

struct LatentSizes {
  static LatentSizes of(const ModelConfig& config);

  uint64_t heads, query_rank, latent;
  uint64_t own, shared;  // the parts of a key that each head has for itself, and that all share
  uint64_t value;
};

// Maps the projections and norms up to the latent, and returns the matrix that expands it.
TensorPtr map_latent_projections(TensorMap& map, const LayerNames& names);

// attn_k_b and attn_v_b: that matrix split so that the keys' half can be applied to the query, and
// only the latent is cached.
std::array<NamedTensor, 2> split_expansion(const TensorPtr& expansion, const LatentSizes& n,
                                           const std::string& block);

// All but the number of heads.
void describe_latent_attention(const LatentSizes& n, Model& model,
                               LatentLayout layout = LatentLayout::kSplit);

}  // namespace kconv
