#pragma once

#include <set>

#include "convert/key_edits.h"
#include "convert/planning.h"
#include "convert/recipes/recipe.h"
#include "convert/recipes/size_target.h"
#include "convert/stages/gguf_files.h"

namespace kconv {

struct QuantizeOptions {
  TypeOptions types;
  // Decides the types that the mix would, which must then be native.
  std::optional<SizeTarget> target;
  bool makes_forecast = false;  // as a target does anyway
  Planning planning;
  const Imatrix* imatrix = nullptr;  // must outlive the plan
  // The plan will not be filled, so the want of an imatrix is only a warning.
  bool is_for_sizes = false;
  bool has_flat_head = false;  // no importance is estimated for a head that the imatrix lacks
  bool compensates = true;     // if the imatrix has covariances
  std::set<uint64_t> pruned_layers;
  SplitOptions splits{.most_bytes = 48'000'000'000};
  std::string name;  // general.name; if empty, a GGUF's own or the checkpoint's folder's
  // Whether a checkpoint's folder, model card and generation_config.json give keys. False only to
  // plan again what a record without them describes.
  bool has_labels = true;
  std::string pre_tokenizer;  // if empty, a GGUF's own, or recognised from the tokenizer
  KeyEdits edits;

  // These two are for a checkpoint.
  bool unsplits_mla = false;         // attn_kv_b stays whole
  bool allows_incompatible = false;  // with llama.cpp

  // These two are for a GGUF source.
  bool allows_requantizing = false;
  bool keeps_splits = false;  // each tensor goes to the split with its source's number
};

// A GGUF at `path`, or splits named after it. The source must outlive the plan.
Plan plan_quantize(const Weights& weights, const std::string& path, const QuantizeOptions& options);
Plan plan_quantize(const GgufModel& source, const std::string& path,
                   const QuantizeOptions& options);

}  // namespace kconv
