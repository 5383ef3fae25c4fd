#pragma once

#include "convert/plan.h"
#include "convert/recipes/mixes.h"

namespace kconv {

struct QuantizeOptions {
  const Mix* mix = &kMixes.front();
  bool is_pure = false;
  uint64_t split_max_bytes = 48'000'000'000;
  std::string name;           // general.name; the config's model_type if empty
  std::string pre_tokenizer;  // recognised from the tokenizer if empty
};

// A GGUF at `path`, or splits named after it if one file would be too large.
Plan plan_quantize(const Weights& weights, const std::string& path, const QuantizeOptions& options);

}  // namespace kconv
