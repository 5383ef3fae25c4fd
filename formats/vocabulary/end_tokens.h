// The tokens that end a reply. transformers takes a list of any length. A GGUF has no list: its
// engines stop at the tokens of a few keys, and at some that they know by their spelling.
#pragma once

#include <array>
#include <optional>
#include <set>
#include <span>
#include <string_view>

#include "formats/vocabulary/vocabulary.h"

namespace kconv {

// The kinds in Vocabulary::special_ids at which llama.cpp stops.
inline constexpr std::array<std::string_view, 6> kEndKinds{"eos",     "eot",     "eom",
                                                           "fim_pad", "fim_rep", "fim_sep"};

// All of them, by kind or by spelling. A checkpoint and its GGUF give the same.
std::set<uint32_t> end_tokens(const Vocabulary& vocabulary);

// Makes each of `ids` an end token, through a free kind where its spelling does not suffice.
void add_end_tokens(std::span<const uint32_t> ids, Vocabulary& vocabulary);

// Some converters leave a marker such as <|im_end|> an ordinary token. llama.cpp corrects that too.
void retype_end_markers(Vocabulary& vocabulary);
// An ordinary token that llama.cpp takes for an end by its spelling, if there is one.
std::optional<uint32_t> ordinary_end_marker(const Vocabulary& vocabulary);

// Whether every engine stops at this token without being told.
bool is_well_known_end(const Vocabulary& vocabulary, uint32_t id);

}  // namespace kconv
