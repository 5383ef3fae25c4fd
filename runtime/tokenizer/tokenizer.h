#pragma once

#include <set>
#include <unordered_map>

#include "runtime/tokenizer/added_tokens.h"
#include "runtime/tokenizer/pattern.h"
#include "runtime/tokenizer/word_encoder.h"

namespace kconv {

// Where a text stands in a longer one, which decides whether SentencePiece puts a space before it.
enum class TextPlace : uint8_t { kFirst, kAfterToken, kAfterText };

// Byte-level BPE or SentencePiece. Safe to share between threads.
class Tokenizer {
 public:
  // `origin` names the model in errors.
  Tokenizer(Vocabulary vocabulary, std::string origin);
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;

  // Recognises special tokens in the text, and adds none.
  std::vector<Token> encode(std::string_view text) const;
  // The same, after a BOS if the model wants one or the text is empty, and before any EOS that
  // it wants.
  std::vector<Token> encode_prompt(std::string_view text) const;
  // As llama.cpp without parse_special: user-defined tokens are recognised, control tokens are not.
  std::vector<Token> encode_plain(std::string_view text, TextPlace place = TextPlace::kFirst) const;
  // Of the added tokens, recognises only those that `accepts`.
  std::vector<Token> encode(std::string_view text, const TokenFilter& accepts,
                            TextPlace place = TextPlace::kFirst) const;
  // The BOS, if the vocabulary asks for one before every text.
  std::optional<Token> added_bos() const;
  // What the token prints as, which is nothing for a control token. It may be part of a character.
  std::string_view bytes_of(Token token) const;
  const std::set<Token>& end_tokens() const { return end_tokens_; }
  bool ends_generation(Token token) const { return end_tokens_.contains(token); }
  // The control or user-defined token with this spelling.
  std::optional<Token> find_added(std::string_view spelling) const;
  // The token of a kind such as "bos" or "eos".
  std::optional<Token> find_special(std::string_view kind) const;

  // Its normal and byte tokens are plain bytes.
  const Vocabulary& vocabulary() const { return vocabulary_; }
  const std::string& origin() const { return origin_; }

 private:
  std::string normalized(std::string_view text, bool takes_prefix) const;
  void encode_words(std::string_view text, std::vector<Token>& tokens) const;
  void encode_pieces(std::string_view text, const TokenFilter& accepts, TextPlace place,
                     std::vector<Token>& tokens) const;

  std::set<Token> end_tokens_;
  Vocabulary vocabulary_;
  std::string origin_;
  WordEncoder words_;
  std::vector<Pattern> patterns_;
  std::string_view lone_bytes_;  // each is a word of its own
  std::unordered_map<std::string_view, Token> added_ids_;
  AddedTokens added_as_written_;
  AddedTokens added_normalized_;
  AddedTokens whole_pieces_;
};

}  // namespace kconv
