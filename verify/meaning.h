// Judges a model whose bytes cannot be made again by what an engine takes from it: its keys, its
// vocabulary and its tensors' values.
#pragma once

#include "convert/models/architecture.h"
#include "convert/plan.h"
#include "verify/keys.h"

namespace kconv {

struct Scope {
  Choices choices = Choices::kFree;
  // Picks the tensors whose values are compared. All if it is empty.
  std::function<bool(std::string_view name)> is_in_doubt;

  bool covers(std::string_view name) const { return !is_in_doubt || is_in_doubt(name); }
};

// What these files of a plan would hold. They are a GGUF's splits, or a spine.
Model planned_model(const Plan& plan, std::span<const PlannedFile> files);

// `expected` has its vocabulary among its keys.
void compare_gguf(const GgufModel& gguf, Model expected, const Scope& scope,
                  const VerifyOptions& options, Verdict& verdict);
// `source` is null unless it is a GGUF, whose own types pass.
void check_tensor_types(const GgufModel& gguf, const GgufModel* source, Verdict& verdict);

void compare_checkpoint(const Checkpoint& checkpoint, const Checkpoint& source, const Scope& scope,
                        const VerifyOptions& options, Verdict& verdict);

}  // namespace kconv
