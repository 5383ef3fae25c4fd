// llama.cpp refuses a model in which a key has another type than the one that it reads.
#pragma once

#include <optional>
#include <string_view>

#include "formats/gguf_metadata.h"

namespace kconv {

// Empty for a list, or a key whose name does not tell.
std::optional<GgufType> type_for_key(std::string_view key, std::string_view architecture);

// Whether the entry has that type, or is a list of it where each layer may have its own value.
bool has_loadable_type(const GgufMetadata& metadata, const GgufMetadata::Entry& entry);

// As the GGUF specification spells it, for one of the types that type_for_key() gives.
std::string_view key_type_name(GgufType type);

}  // namespace kconv
