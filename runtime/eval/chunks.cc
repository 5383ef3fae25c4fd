#include "runtime/eval/chunks.h"

#include "runtime/eval/bundled_text.h"

namespace kconv {

Chunks cut_into_chunks(const Tokenizer& tokenizer, std::string_view text, size_t length,
                       size_t most) {
  if (text.ends_with('\n')) text.remove_suffix(1);
  Chunks chunks{length, tokenizer.encode_plain(text), tokenizer.added_bos()};
  if (chunks.bos) chunks.tokens.insert(chunks.tokens.begin(), *chunks.bos);
  chunks.tokens.resize(std::min(chunks.count(), most) * length);
  for (size_t chunk = 0; chunks.bos && chunk < chunks.count(); ++chunk) {
    chunks.tokens[chunk * length] = *chunks.bos;
  }
  return chunks;
}

Hash vocabulary_fingerprint(const Vocabulary& vocabulary, const Tokenizer& tokenizer) {
  Hasher hasher;
  for (Token token = 0; token < vocabulary.types.size(); ++token) {
    hasher.add_field(vocabulary.types[token] == kNormalToken ? tokenizer.bytes_of(token) : "");
  }
  hasher.add_field(tokenizer.added_bos().value_or(UINT32_MAX));
  for (const Token token : tokenizer.encode_plain(kBundledText)) hasher.add_field(token);
  return hasher.result();
}

}  // namespace kconv
