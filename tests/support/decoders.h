#pragma once

#include <string>

namespace kconv {

// A random checkpoint of two layers and width 32, for a class of Llama's, Mistral's or Qwen's
// families, with the tiny Kimi K2's vocabulary. `settings` are further members of its config, which
// replace those of the same names.
void write_decoder(const std::string& folder, const std::string& class_name,
                   const std::string& settings = "");

}  // namespace kconv
