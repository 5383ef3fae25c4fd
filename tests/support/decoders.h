#pragma once

#include <string>
#include <vector>

namespace kconv {

// A random checkpoint of two layers and width 32, for a class of Llama's, Mistral's or Qwen's
// families, with the tiny Kimi K2's vocabulary. `settings` are further members of its config, which
// replace those of the same names.
void write_decoder(const std::string& folder, const std::string& class_name,
                   const std::string& settings = "");

// Of any model that krun runs, for a fixed text that is fed `step` tokens at a time.
std::vector<float> logits_in_steps(const std::string& model, size_t tokens = 6, size_t step = 6);

}  // namespace kconv
