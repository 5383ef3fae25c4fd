#pragma once

#include "runtime/models/loader.h"

namespace kconv {

// RoPE with linear, YaRN or Llama 3 scaling.
struct Rotary {
  // `scales_softmax` is DeepSeek's way of scaling, which corrects the scores too.
  Rotary(Loader& loader, size_t default_dimensions, bool scales_softmax = false);

  size_t dimensions;
  Rotation rotation;
  float score_scale = 1;  // what attention scores are multiplied by, besides 1 / sqrt(width)
};

// The angle by which each pair of a head's first `dimensions` values turns for each position.
std::vector<float> rotary_frequencies(Loader& loader, size_t dimensions);

}  // namespace kconv
