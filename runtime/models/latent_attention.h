#pragma once

#include "runtime/models/layers.h"
#include "runtime/models/rotary.h"

namespace kconv {

// Multi-head latent attention (arXiv:2405.04434), with Kimi K3's output gate and K3.1's indexer
// where the model has them. Keys and values are never expanded: the queries move into the latent
// space instead, and only the latent is cached.
class LatentAttention {
 public:
  LatentAttention(Loader& loader, const std::string& block);

  // Its keys are the latent, and then the part of the key that all heads share.
  Past make_past(size_t context) const;
  // `rotary` is null for a model without positions.
  Activations operator()(View in, const Past& past, size_t position, const Rotary* rotary) const;

 private:
  struct Sizes {
    explicit Sizes(const Loader& loader);
    size_t own() const { return key - shared; }

    bool is_split;
    size_t hidden, heads, query_rank, latent, key, shared, value;
  };
  struct LowRankQuery {
    Linear down;
    Norm norm;
  };
  // DeepSeek V3.2's lightning indexer, without its rotation.
  struct Indexer {
    Indexer(Loader& loader, const std::string& module, const Sizes& n);

    size_t heads, width, count;
    Linear query, key, weights;
    Norm key_norm;
  };

  void load_expansion(Loader& loader, const std::string& block);
  Activations gather(View in, View low_rank, View queries, const Past& past, size_t position,
                     float scale) const;

  Backend* backend_;
  Sizes n_;
  std::optional<LowRankQuery> low_rank_;
  Linear query_, compress_;
  Norm latent_norm_;
  WeightPtr query_to_latent_, latent_to_value_;
  std::string expansion_name_;  // if those two are the halves of one tensor
  std::optional<Indexer> indexer_;
  std::optional<Linear> gate_;
  Linear output_;
};

}  // namespace kconv
