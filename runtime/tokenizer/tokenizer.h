#pragma once

#include <functional>
#include <unordered_map>

#include "formats/vocabulary/pre_tokenizers.h"
#include "formats/vocabulary/vocabulary.h"
#include "runtime/backend.h"
#include "runtime/tokenizer/pattern.h"

namespace kconv {

// Byte-level BPE. Safe to share between threads.
class Tokenizer {
 public:
  // `origin` names the model in errors.
  Tokenizer(Vocabulary vocabulary, std::string origin);
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;

  // Recognises special tokens in the text, and adds none.
  std::vector<Token> encode(std::string_view text) const;
  // The same, after a BOS if the model wants one or the text is empty.
  std::vector<Token> encode_prompt(std::string_view text) const;
  // As llama.cpp without parse_special: user-defined tokens are recognised, control tokens are not.
  std::vector<Token> encode_plain(std::string_view text) const;
  // Of the added tokens, recognises only those that `accepts`.
  std::vector<Token> encode(std::string_view text, const std::function<bool(Token)>& accepts) const;
  // The BOS, if the vocabulary asks for one before every text.
  std::optional<Token> added_bos() const;
  // What the token prints as, which is nothing for a control token. It may be part of a character.
  std::string_view bytes_of(Token token) const;
  bool ends_generation(Token token) const;
  // The control or user-defined token with this spelling.
  std::optional<Token> find_added(std::string_view spelling) const;

  // Its normal tokens are plain bytes.
  const Vocabulary& vocabulary() const { return vocabulary_; }
  const std::string& origin() const { return origin_; }

 private:
  void index_merges();
  void encode_words(std::string_view text, std::vector<Token>& tokens) const;
  void encode_word(std::string_view word, std::vector<Token>& tokens) const;
  std::optional<Token> find(std::string_view bytes) const;

  Vocabulary vocabulary_;
  std::string origin_;
  Merging merging_;
  std::vector<Pattern> patterns_;
  std::unordered_map<std::string_view, Token> normal_tokens_;
  std::unordered_map<uint64_t, uint32_t> merge_ranks_;       // by the two tokens' ids
  std::array<std::vector<Token>, 256> added_by_first_byte_;  // longest first
};

}  // namespace kconv
