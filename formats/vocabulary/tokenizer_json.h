// What the readers of tokenizer.json's components share.
#pragma once

#include <string_view>
#include <vector>

#include "formats/vocabulary/vocabulary.h"

namespace kconv {

// The steps of a component, which may be absent, single, or a "Sequence" listed under `list_key`.
std::vector<const Json*> steps_of(const Json& component, std::string_view list_key);

// For a tokenizer with a ByteLevel step, whose tokens and merges the vocabulary has.
std::string_view recognise_pre_tokenizer(const Json& tokenizer, const Json& settings,
                                         const Json& config, const std::string& origin,
                                         const Vocabulary& vocabulary);

}  // namespace kconv
