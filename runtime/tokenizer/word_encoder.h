#pragma once

#include <deque>
#include <unordered_map>

#include "formats/vocabulary/pre_tokenizers.h"
#include "formats/vocabulary/vocabulary.h"
#include "runtime/token.h"

namespace kconv {

// Byte-pair encoding of one word, which in SentencePiece may be a whole text.
class WordEncoder {
 public:
  // The vocabulary's normal and byte tokens must be plain bytes, and it must outlive this.
  WordEncoder(const Vocabulary& vocabulary, Merging merging);

  void encode(std::string_view word, std::vector<Token>& tokens) const;

 private:
  void index_added_tokens();
  void index_merges();
  std::optional<Token> find(std::string_view bytes) const;
  std::optional<uint32_t> rank_of(std::string_view left, std::string_view right) const;
  void encode_missing(std::string_view character, std::vector<Token>& tokens) const;

  const Vocabulary& vocabulary_;
  Merging merging_;
  std::deque<std::string> added_bytes_;  // which some keys of `ids_` point into
  std::unordered_map<std::string_view, Token> ids_;
  std::unordered_map<uint64_t, uint32_t> merge_ranks_;  // by the two tokens' ids
  std::array<std::optional<Token>, 256> byte_tokens_;
};

// The bytes that a normal token stands for.
std::string plain_bytes(const Vocabulary& vocabulary, std::string_view spelling);

}  // namespace kconv
