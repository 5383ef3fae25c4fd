// The parts that networks are built from. Each loads its own weights, named after `module`.
#pragma once

#include "runtime/models/loader.h"

namespace kconv {

// With a bias if the model has one.
class Linear {
 public:
  Linear(Loader& loader, const std::string& module, size_t outputs, size_t inputs);

  Activations operator()(View in) const;

 private:
  Backend* backend_;
  size_t outputs_;
  WeightPtr weight_;
  WeightPtr bias_;
};

// A layer norm if the model has a bias for it, otherwise an RMS norm.
class Norm {
 public:
  Norm(Loader& loader, const std::string& module, size_t width, float epsilon);

  void apply(View in, View out) const;
  Activations operator()(View in) const;

 private:
  Backend* backend_;
  float epsilon_;
  WeightPtr gain_;
  WeightPtr bias_;
};

// down(gating(gate(x), up(x))). `suffix` follows ffn_gate and the others.
class GatedFeedForward {
 public:
  GatedFeedForward(Loader& loader, const std::string& block, const std::string& suffix,
                   size_t width, Gating gating = {});
  void add(View in, View sum) const;

 private:
  Backend* backend_;
  Gating gating_;
  Linear gate_, up_, down_;
};

Past make_attention_past(Backend& backend, size_t context, size_t key_heads, size_t width);
// Remembers the keys and values, and gives each token's heads side by side.
Activations self_attention(Backend& backend, const Past& past, size_t position, View queries,
                           View keys, View values, float score_scale = 1, size_t window = 0);

std::string block_name(size_t layer);

// Empty if the layer is dense. The experts take and give vectors of `inputs`.
std::optional<RoutedExperts> load_experts(Loader& loader, size_t layer, size_t inputs,
                                          Gating gating = {});
// The layer's dense network or, where there are experts, its shared ones.
GatedFeedForward load_feed_forward(Loader& loader, size_t layer, bool has_experts,
                                   Gating gating = {});

// A decoder's two ends: tokens to states, and states to logits.
class Decoder : public Network {
 public:
  size_t layer_count() const final { return layer_count_; }
  size_t state_width() const override { return hidden_; }
  size_t vocabulary_size() const final { return vocabulary_size_; }
  void embed(std::span<const Token> tokens, size_t /*position*/, View states) const override {
    backend_.look_up(*embedding_, tokens, states);
  }
  Activations logits(View states) const override { return head_(norm_(states)); }

 protected:
  Decoder(Loader& loader, float epsilon);

  // One `Layer(loader, number, extra...)` for each block.
  template <class Layer, class... Extra>
  static std::vector<Layer> load_layers(Loader& loader, const Extra&... extra) {
    std::vector<Layer> layers;
    for (size_t i = 0; i < loader.layer_count(); ++i) {
      layers.emplace_back(loader, i, extra...);
    }
    return layers;
  }

  Backend& backend() const { return backend_; }

 private:
  Backend& backend_;
  size_t layer_count_, hidden_, vocabulary_size_;
  WeightPtr embedding_;
  Norm norm_;
  Linear head_;
};

}  // namespace kconv
