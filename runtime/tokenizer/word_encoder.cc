#include "runtime/tokenizer/word_encoder.h"

#include <algorithm>
#include <bit>

#include "formats/vocabulary/byte_map.h"
#include "formats/vocabulary/pair_merging.h"
#include "formats/vocabulary/plain_text.h"

namespace kconv {
namespace {

uint64_t pair_key(Token left, Token right) { return uint64_t{left} << 32 | right; }

// Falls as the score rises, and is the same for 0 and -0.
uint32_t rank_of_score(float score) {
  const auto bits = std::bit_cast<uint32_t>(score + 0.0F);
  return bits >> 31 != 0 ? bits : 0x7FFFFFFF - bits;
}

// A piece stays one where a fine-tune adds it again under rules that do not match it everywhere.
bool is_still_a_piece(const Vocabulary& vocabulary, Token id) {
  const auto rules = vocabulary.rules.find(id);
  return vocabulary.is_sentence_piece() && vocabulary.types[id] == kUserDefinedToken &&
         vocabulary.scores[id] != kAddedScore && rules != vocabulary.rules.end() &&
         (rules->second.normalized || rules->second.single_word);
}

}  // namespace

std::string plain_bytes(const Vocabulary& vocabulary, std::string_view spelling) {
  if (vocabulary.is_sentence_piece()) return with_spaces(spelling);
  return unspell_bytes(spelling).value_or(std::string(spelling));
}

WordEncoder::WordEncoder(const Vocabulary& vocabulary, Merging merging)
    : vocabulary_(vocabulary), merging_(merging) {
  for (Token id = 0; id < vocabulary.tokens.size(); ++id) {
    const std::string& bytes = vocabulary.tokens[id];
    if (vocabulary.types[id] == kNormalToken || is_still_a_piece(vocabulary, id)) {
      ids_.emplace(bytes, id);
    } else if (vocabulary.types[id] == kByteToken && bytes.size() == 1) {
      byte_tokens_[static_cast<uint8_t>(bytes.front())] = id;
    }
  }
  if (merging == Merging::kByTokenRank) return;
  if (!vocabulary.is_sentence_piece()) index_added_tokens();
  index_merges();
}

// A token that a fine-tune lists as added is still the byte, or the result of the merge, that it
// was.
void WordEncoder::index_added_tokens() {
  for (Token id = 0; id < vocabulary_.tokens.size(); ++id) {
    const int32_t type = vocabulary_.types[id];
    if (type != kControlToken && type != kUserDefinedToken) continue;
    if (std::optional<std::string> bytes = unspell_bytes(vocabulary_.tokens[id])) {
      ids_.emplace(added_bytes_.emplace_back(std::move(*bytes)), id);
    }
  }
}

void WordEncoder::index_merges() {
  for (uint32_t rank = 0; rank < vocabulary_.merges.size(); ++rank) {
    const std::string_view merge = vocabulary_.merges[rank];
    const size_t space = merge.find(' ');
    const std::optional<Token> left = find(plain_bytes(vocabulary_, merge.substr(0, space)));
    const std::optional<Token> right = find(plain_bytes(vocabulary_, merge.substr(space + 1)));
    if (left && right) merge_ranks_.emplace(pair_key(*left, *right), rank);
  }
}

std::optional<Token> WordEncoder::find(std::string_view bytes) const {
  const auto found = ids_.find(bytes);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<uint32_t> WordEncoder::rank_of(std::string_view left, std::string_view right) const {
  if (merging_ == Merging::kByTokenRank || merging_ == Merging::kByScore) {
    const std::optional<Token> joined = find({left.data(), left.size() + right.size()});
    if (!joined || merging_ == Merging::kByTokenRank) return joined;
    return rank_of_score(vocabulary_.scores[*joined]);
  }
  const auto rank = merge_ranks_.find(pair_key(find(left).value_or(-1), find(right).value_or(-1)));
  return rank == merge_ranks_.end() ? std::nullopt : std::optional(rank->second);
}

void WordEncoder::encode_missing(std::string_view character, std::vector<Token>& tokens) const {
  const size_t start = tokens.size();
  for (const uint8_t byte : character == " " ? kSpaceMark : character) {
    if (const std::optional<Token> token = byte_tokens_[byte]) {
      tokens.push_back(*token);
      continue;
    }
    // One token stands for a whole run of unknown characters.
    tokens.resize(start);
    const auto unknown = vocabulary_.special_ids.find("unknown");
    if (unknown == vocabulary_.special_ids.end()) return;
    if (tokens.empty() || tokens.back() != unknown->second) tokens.push_back(unknown->second);
    return;
  }
}

void WordEncoder::encode(std::string_view word, std::vector<Token>& tokens) const {
  const bool tries_whole =
      merging_ == Merging::kWholeThenListed || merging_ == Merging::kByTokenRank;
  const std::optional<Token> whole = tries_whole ? find(word) : std::nullopt;
  if (whole && vocabulary_.types[*whole] == kNormalToken) {
    tokens.push_back(*whole);
    return;
  }
  const auto rank = [&](std::string_view left, std::string_view right) {
    return rank_of(left, right);
  };
  // Some byte-level vocabularies lack a few control bytes, and their own tokenizers drop those too.
  for (const std::string_view part : merge_pairs(word, rank, vocabulary_.is_sentence_piece())) {
    if (const std::optional<Token> token = find(part)) {
      tokens.push_back(*token);
    } else if (vocabulary_.is_sentence_piece()) {
      encode_missing(part, tokens);
    }
  }
}

}  // namespace kconv
