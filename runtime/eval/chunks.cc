#include "runtime/eval/chunks.h"

#include <algorithm>

#include "runtime/eval/bundled_text.h"

namespace kconv {
namespace {

// Encoding takes several times its text's memory, so a long one goes in pieces of about this size.
constexpr size_t kPieceBytes = 64 * kKiB;
// What follows a piece is encoded with it, to see that the cut changes no token.
constexpr size_t kLookAheadBytes = 2 * kKiB;
// Saved bases hold a hash of its tokens, so it must not change. NFC leaves it as it is.
constexpr std::string_view kVariedText =
    "Total:  7   42    365\n\n 1 12 123 1234 12345 1234567 3.14159 1,000,000 x86 2nd 0x1F\n"
    "HE'S here, she'LL go; we'd've won't McDonald iPhone getElementById XMLHttpRequest\n"
    "a.b(c)[d]{e} _name #tag @user $5 (one) -two /usr/bin;\n// end\n</p>\n/* a */ ...?! ---\n"
    "\tif (x) {\r\n\t\treturn;\r\n\t}\r\n\r\nend.  \n \n\n\n   next\t\tcell\n"
    "Grüße aus Köln, l'été à São Paulo. Привет, мир! Καλημέρα. مرحبا بالعالم ١٢٣٤\n"
    "我们在2024年用Python写了一个AI模型，它很好。 你好 世界 これは日本語のテキストです。\n"
    "안녕하세요 여러분. नमस्ते दुनिया, यह हिंदी है। สวัสดีครับ வணக்கம் “quoted” — ½ m² 🙂👍\n";

size_t next_character(std::string_view text, size_t at) {
  while (at < text.size() && (static_cast<uint8_t>(text[at]) & 0xC0) == 0x80) ++at;
  return at;
}

}  // namespace

ChunkCutter::ChunkCutter(const Tokenizer& tokenizer, size_t length, size_t most)
    : tokenizer_(tokenizer),
      most_(most),
      chunks_{length, {}, tokenizer.added_bos()},
      piece_bytes_(kPieceBytes) {
  if (chunks_.bos) chunks_.tokens.push_back(*chunks_.bos);
}

void ChunkCutter::add(std::string_view text) {
  while (!text.empty() && !is_full()) {
    const size_t room =
        piece_bytes_ + kLookAheadBytes - std::min(pending_.size(), piece_bytes_ + kLookAheadBytes);
    const size_t taken = std::min(next_character(text, room), text.size());
    pending_ += text.substr(0, taken);
    text.remove_prefix(taken);
    if (!text.empty()) piece_bytes_ = encode_piece() ? kPieceBytes : 2 * piece_bytes_;
  }
}

bool ChunkCutter::encode_piece() {
  const std::vector<Token> tokens = tokenizer_.encode_plain(pending_, place_);
  for (size_t cut = next_character(pending_, piece_bytes_);
       cut < piece_bytes_ + kLookAheadBytes / 2; cut = next_character(pending_, cut + 1)) {
    const std::vector<Token> rest =
        tokenizer_.encode_plain(std::string_view(pending_).substr(cut), TextPlace::kAfterText);
    if (rest.size() > tokens.size() ||
        !std::ranges::equal(rest, std::span(tokens).last(rest.size()))) {
      continue;
    }
    chunks_.tokens.insert(chunks_.tokens.end(), tokens.begin(), tokens.end() - std::ssize(rest));
    pending_.erase(0, cut);
    place_ = TextPlace::kAfterText;
    return true;
  }
  return false;
}

Chunks ChunkCutter::finish() {
  if (!is_full()) {
    if (pending_.ends_with('\n')) pending_.pop_back();
    std::ranges::copy(tokenizer_.encode_plain(pending_, place_),
                      std::back_inserter(chunks_.tokens));
  }
  chunks_.tokens.resize(std::min(chunks_.count(), most_) * chunks_.length);
  for (size_t chunk = 0; chunks_.bos && chunk < chunks_.count(); ++chunk) {
    chunks_.tokens[chunk * chunks_.length] = *chunks_.bos;
  }
  return std::move(chunks_);
}

Chunks cut_into_chunks(const Tokenizer& tokenizer, std::string_view text, size_t length,
                       size_t most) {
  ChunkCutter cutter(tokenizer, length, most);
  cutter.add(text);
  return cutter.finish();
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

Hash splitting_fingerprint(const Tokenizer& tokenizer) {
  Hasher hasher;
  for (const Token token : tokenizer.encode_plain(kVariedText)) hasher.add_field(token);
  // A chat marker that has the type of a normal token is cut into pieces. Tools differ in which of
  // the other types they give it.
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  for (Token token = 0; token < vocabulary.types.size(); ++token) {
    if (vocabulary.types[token] == kNormalToken || vocabulary.types[token] == kByteToken) {
      hasher.add_field(token);
    }
  }
  return hasher.result();
}

std::optional<Hash> template_fingerprint(const Tokenizer& tokenizer) {
  std::set<std::string_view> texts;  // tools spell their names differently
  for (const auto& [name, text] : tokenizer.vocabulary().chat_templates) {
    if (name != "rerank") texts.insert(text);
  }
  if (texts.empty()) return std::nullopt;
  Hasher hasher;
  for (const std::string_view text : texts) {
    hasher.add_field(text);
    if (text.find("bos_token") != std::string_view::npos) {
      hasher.add_field(tokenizer.find_special("bos").value_or(UINT32_MAX));
    }
  }
  return hasher.result();
}

Hash rules_fingerprint(const Tokenizer& tokenizer) {
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  Hasher hasher;
  hasher.add_field(vocabulary.composes ? "NFC" : "");
  for (const auto& [token, rules] : vocabulary.rules) {
    hasher.add_field(token);
    for (const auto& [name, rule] : kTokenRules) hasher.add_field(rules.*rule ? name : "");
  }
  for (const Token token : vocabulary.suppressed_ids) hasher.add_field(token);
  // Merges and scores are spelled in several ways, so what they make of each token stands for them.
  for (Token token = 0; token < vocabulary.types.size(); ++token) {
    const std::string_view text = tokenizer.bytes_of(token);
    if (vocabulary.types[token] != kNormalToken || !is_utf8(text)) continue;
    for (const Token part : tokenizer.encode_plain(text, TextPlace::kAfterText)) {
      hasher.add_field(part);
    }
  }
  return hasher.result();
}

}  // namespace kconv
