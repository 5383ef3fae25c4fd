// What a GGUF says about its model, besides how to compute it.
#pragma once

#include <string>

#include "convert/models/architecture.h"
#include "formats/checkpoint.h"
#include "formats/gguf_metadata.h"
#include "formats/vocabulary/vocabulary.h"

namespace kconv {

// The folder's name or, in the hub's cache, the repository's. Empty if the folder's is a commit's
// hash, or is not text.
std::string model_name_of(const std::string& folder);

// llama.cpp changes how special tokens are matched in any model whose name holds "phi3", as
// "delphi-3b" does, or fails to load it. Gives a spelling that does so only where that is right.
std::string name_without_token_rules(std::string name, const Vocabulary& vocabulary);
// Sets general.name to that spelling, with a note if it differs.
void set_name(const std::string& wanted, const Vocabulary& vocabulary, Model& model);
// Empty unless general.name is a text.
std::string_view name_in(const GgufMetadata& metadata);
// How a GGUF's name, in place of its old one, spoils its tokenizer. Empty if it does not.
std::string conflict_of_name(const GgufMetadata& metadata, std::string_view old_name);
// For a GGUF. Respells a name that brings rules, and refuses one that loses them.
void rename_model(const std::string& wanted, Model& model);

// The licence in the model card, and the sampling settings in generation_config.json.
void write_labels(const Checkpoint& checkpoint, GgufMetadata& metadata);

}  // namespace kconv
