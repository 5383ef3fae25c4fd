// The readers behind read_vocabulary(). Each fills a vocabulary whose tokens start out unused.
#pragma once

#include "formats/vocabulary/vocabulary.h"

namespace kconv {

void read_tokenizer_json(const InputFile& input, Vocabulary& vocabulary);
void read_tiktoken(const InputFile& input, Vocabulary& vocabulary);

// `origin` names the file in errors.
void set_token(Vocabulary& vocabulary, const std::string& origin, std::optional<uint64_t> id,
               std::string text, int32_t type);
// `entry` has "content" and "special".
void set_added_token(Vocabulary& vocabulary, const std::string& origin, std::optional<uint64_t> id,
                     const Json& entry);

}  // namespace kconv
