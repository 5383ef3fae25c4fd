// The type of each tensor of a GGUF: from the flags, the user's rules, and the mix.
#pragma once

#include "convert/models/architecture.h"
#include "convert/recipes/mixes.h"
#include "convert/recipes/type_rule.h"

namespace kconv {

// One type for the routed experts, and a wide one for the rest.
struct ExpertTypes {
  const Codec* routed;  // null for their own
  bool decides_rest;    // otherwise the mix does

  const Codec& rest() const;
};

struct TypeOptions {
  const Mix* mix = &mix_named("native");
  bool is_pure = false;         // the base type wherever the mix would decide
  std::vector<TypeRule> rules;  // the first that matches counts
  const Codec* output_type = nullptr;
  const Codec* embedding_type = nullptr;
  bool leaves_output = false;
  std::optional<ExpertTypes> experts;
  // To finish or verify what version 0.1.0 began. Its mixes repacked nothing, its MXFP4_MOE took
  // every stack of matrices for experts, and it kept NVFP4 in fewer tensors.
  bool uses_mixes_of_0_1 = false;
};

// What the types depend on besides the model and the options.
struct Circumstances {
  uint64_t layers;  // before any were pruned
  bool is_from_gguf;
  bool is_calibrated;
  // llama-quantize numbers tensors in the order of layers and names, but with --keep-split in that
  // of the files.
  bool counts_in_file_order;
};

struct TypeChoice {
  enum class Source : uint8_t { kFixed, kUser, kRecipe, kMix };

  const Codec* type;
  const Codec* fallback_from = nullptr;  // if rows do not divide into the blocks of this one
  Source source = Source::kUser;
};

struct Recipe {
  std::vector<TypeChoice> choices;  // for each of the model's tensors
  uint32_t file_type;
  bool changes_commonest_type = true;
  std::vector<std::string> notes;
};

// Gives the types that llama-quantize would, except that a mix repacks a tensor without loss where
// that takes no more bytes. A rule that matches nothing is a usage error, and so
// is a type that a tensor does not have and kconv cannot make.
Recipe choose_types(const Model& model, const TypeOptions& options,
                    const Circumstances& circumstances);

}  // namespace kconv
