#pragma once

#include "runtime/models/network.h"

namespace kconv {

// How a model treats positions that are far apart, which a short chunk shows faintly or not at all.
struct Reach {
  size_t context = 0;
  std::vector<int32_t> windows;    // of each layer; 0 or absent for none
  std::vector<float> frequencies;  // of RoPE, if the model has it
};

// Of a model that a network has been made from, so that its keys are known to be sound.
Reach reach_of(const Model& model, Backend& backend);

// The names of the settings in which the two differ, and which chunks of `length` do not judge.
std::vector<std::string> unjudged_settings(const Reach& one, const Reach& other, size_t length);

}  // namespace kconv
