#pragma once

#include <span>

#include "convert/executor/output_lock.h"
#include "runtime/loaded_model.h"

namespace kconv {

// Refuses, before any work, an output that cannot be created, is one of the inputs, could be part
// of any model, or exists and may not be replaced. Makes its folder. `text_path` may be empty.
// The result keeps other writers from the name, and must live until the output is written.
[[nodiscard]] std::unique_ptr<OutputLock> prepare_output(const std::string& path, bool may_replace,
                                                         std::span<const LoadedModel* const> models,
                                                         const std::string& text_path = "");

bool holds_only_logits(const std::string& path);

}  // namespace kconv
