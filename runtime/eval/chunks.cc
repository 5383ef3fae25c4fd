#include "runtime/eval/chunks.h"

#include "runtime/eval/bundled_text.h"

namespace kconv {
namespace {

// Encoding takes several times its text's memory, so a long one goes in pieces. No pre-tokenizer
// joins a space to the visible character before it.
std::string_view first_piece(std::string_view text) {
  size_t end = text.find(' ', 64 * kKiB);
  while (end != std::string_view::npos && (text[end - 1] <= ' ' || text[end - 1] > '~')) {
    end = text.find(' ', end + 1);
  }
  return text.substr(0, end);
}

}  // namespace

Chunks cut_into_chunks(const Tokenizer& tokenizer, std::string_view text, size_t length,
                       size_t most) {
  if (text.ends_with('\n')) text.remove_suffix(1);
  Chunks chunks{length, {}, tokenizer.added_bos()};
  if (chunks.bos) chunks.tokens.push_back(*chunks.bos);
  for (TextPlace place = TextPlace::kFirst; !text.empty() && chunks.count() < most;
       place = TextPlace::kAfterText) {
    const std::string_view piece = first_piece(text);
    std::ranges::copy(tokenizer.encode_plain(piece, place), std::back_inserter(chunks.tokens));
    text.remove_prefix(piece.size());
  }
  chunks.tokens.resize(std::min(chunks.count(), most) * length);
  for (size_t chunk = 0; chunks.bos && chunk < chunks.count(); ++chunk) {
    chunks.tokens[chunk * length] = *chunks.bos;
  }
  return chunks;
}

Hash vocabulary_fingerprint(const Tokenizer& tokenizer) {
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  Hasher hasher;
  for (Token token = 0; token < vocabulary.types.size(); ++token) {
    const std::string_view spelling = vocabulary.tokens[token];
    const bool is_spare =
        vocabulary.types[token] == kUnusedToken || spelling.starts_with("<|reserved_");
    hasher.add_field(is_spare ? "" : spelling);
  }
  hasher.add_field(tokenizer.added_bos().value_or(UINT32_MAX));
  for (const Token token : tokenizer.encode_plain(kBundledText)) hasher.add_field(token);
  return hasher.result();
}

}  // namespace kconv
