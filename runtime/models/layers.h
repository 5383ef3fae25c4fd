// The parts that networks are built from. Each loads its own weights, named after `module`.
#pragma once

#include "runtime/models/loader.h"

namespace kconv {

// With a bias if the model has one.
class Linear {
 public:
  Linear(Loader& loader, const std::string& module, size_t outputs, size_t inputs);

  void apply(View in, View out) const;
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
  Activations operator()(View in) const;

 private:
  Backend* backend_;
  Gating gating_;
  Linear gate_, up_, down_;
};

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
  Activations logits(View states) final { return head_(norm_(states)); }

 protected:
  Decoder(Loader& loader, float epsilon);
  Activations embed(std::span<const Token> tokens) const;

  // One `Layer(loader, number, extra...)` for each block.
  template <class Layer, class... Extra>
  static std::vector<Layer> load_layers(Loader& loader, const Extra&... extra) {
    std::vector<Layer> layers;
    for (size_t i = 0; i < loader.size("block_count"); ++i) {
      layers.emplace_back(loader, i, extra...);
    }
    return layers;
  }

  Backend& backend() const { return backend_; }

 private:
  Backend& backend_;
  size_t hidden_;
  WeightPtr embedding_;
  Norm norm_;
  Linear head_;
};

}  // namespace kconv
