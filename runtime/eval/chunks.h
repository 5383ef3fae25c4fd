// A text as llama-perplexity cuts it. The method is in docs/evaluate.md.
#pragma once

#include "formats/hash.h"
#include "runtime/tokenizer/tokenizer.h"

namespace kconv {

// Runs of tokens of one length, each of which starts with an empty cache.
struct Chunks {
  static constexpr size_t kShortest = 4;

  size_t length = 0;
  std::vector<Token> tokens;  // a BOS has already replaced the first of each chunk
  std::optional<Token> bos;

  size_t count() const { return tokens.size() / length; }
  std::span<const Token> some(size_t first, size_t chunks = 1) const {
    return std::span(tokens).subspan(first * length, chunks * length);
  }
  // The predictions that count are those made in a chunk's second half.
  size_t first_scored() const { return length / 2; }
  size_t scored_count() const { return length - 1 - first_scored(); }
  bool is_scored(size_t position) const {
    return position >= first_scored() && position + 1 < length;
  }
};

// Takes a text in parts, and gives the tokens that it would have if it were encoded whole.
class ChunkCutter {
 public:
  // The tokenizer must outlive it.
  ChunkCutter(const Tokenizer& tokenizer, size_t length, size_t most);

  // Parts end between characters.
  void add(std::string_view text);
  // Whether more text would make no difference.
  bool is_full() const { return chunks_.count() >= most_; }
  uint64_t token_bytes() const { return chunks_.tokens.size() * sizeof(Token); }
  // Whole chunks only, and at most `most` of them. There may be none.
  Chunks finish();

 private:
  // False if every cut near the piece's end would change a token.
  bool encode_piece();

  const Tokenizer& tokenizer_;
  size_t most_;
  Chunks chunks_;
  size_t piece_bytes_;
  std::string pending_;
  TextPlace place_ = TextPlace::kFirst;
};

// The same for a text that is in memory.
Chunks cut_into_chunks(const Tokenizer& tokenizer, std::string_view text, size_t length,
                       size_t most);

// Equal for two artifacts if their tokens are spelled the same and they cut up text alike. Tokens'
// kinds and the names of spare ones are left out, since converters disagree about those.
Hash vocabulary_fingerprint(const Tokenizer& tokenizer);
// Tells apart pre-tokenizers that cut English prose alike, and chat markers that are
// not kept whole.
Hash splitting_fingerprint(const Tokenizer& tokenizer);
// Of the chat templates, if there are any.
std::optional<Hash> template_fingerprint(const Tokenizer& tokenizer);
// Of what acts only on rare texts, and llama.cpp's converter leaves out: NFC, the added tokens'
// rules, and the tokens that are never generated.
Hash rules_fingerprint(const Tokenizer& tokenizer);

}  // namespace kconv
