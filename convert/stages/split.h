// A GGUF's tensors, untouched, in other files.
#pragma once

#include "convert/key_edits.h"
#include "convert/stages/gguf_files.h"

namespace kconv {

// Splits named after `path`, cut where llama-gguf-split would, even if there is only one.
Plan plan_split(const GgufModel& source, const std::string& path, const SplitOptions& options,
                const KeyEdits& edits = {});

Plan plan_merge(const GgufModel& source, const std::string& path, const KeyEdits& edits = {});

}  // namespace kconv
