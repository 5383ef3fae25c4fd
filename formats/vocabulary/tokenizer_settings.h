// tokenizer_config.json, and the older special_tokens_map.json, as transformers combines them.
#pragma once

#include <map>
#include <string_view>

#include "formats/checkpoint.h"

namespace kconv {

inline constexpr std::string_view kTokenizerSettingsName = "tokenizer_config.json";

// Refuses settings that change the ids and that a vocabulary cannot hold.
Json read_tokenizer_settings(const Checkpoint& checkpoint);

// Whether the settings list the added tokens themselves, which makes the older files idle.
bool lists_added_tokens(const Json& settings);

// Of a token that the settings name by its spelling, or by an object with one.
const std::string& spelling_of(const Json& token);

// The class that transformers loads the tokenizer with, less any "Fast". Empty for the plain one,
// which adds nothing to the files.
std::string_view tokenizer_class(const Json& settings, const Json& config);
// By their settings' names, with "" for none. Empty for a class that kconv does not know.
std::map<std::string, std::string> default_tokens_of(std::string_view tokenizer_class);

}  // namespace kconv
