#include "runtime/tokenizer/tokenizer.h"

#include <algorithm>
#include <charconv>

#include "formats/vocabulary/byte_map.h"
#include "formats/vocabulary/end_tokens.h"
#include "formats/vocabulary/plain_text.h"
#include "quant/error.h"
#include "runtime/tokenizer/unicode.h"

namespace kconv {
namespace {

Vocabulary with_plain_tokens(Vocabulary vocabulary) {
  for (Token id = 0; id < vocabulary.tokens.size(); ++id) {
    std::string& text = vocabulary.tokens[id];
    // Command R has some that are not spelled by the byte map, beside the same text that is.
    if (vocabulary.types[id] == kNormalToken && !vocabulary.is_sentence_piece() &&
        !unspell_bytes(text)) {
      vocabulary.types[id] = kUndefinedToken;
    }
    if (vocabulary.types[id] == kNormalToken) text = plain_bytes(vocabulary, text);
    if (vocabulary.types[id] == kByteToken && text.size() == 6 && text.starts_with("<0x")) {
      uint8_t byte = 0;
      std::from_chars(&text[3], &text[5], byte, 16);
      text.assign(1, static_cast<char>(byte));
    }
  }
  return vocabulary;
}

Merging merging_of(const Vocabulary& vocabulary, const std::string& origin) {
  if (vocabulary.is_sentence_piece()) {
    return vocabulary.merges.empty() ? Merging::kByScore : Merging::kListed;
  }
  const PreTokenizer* known = pre_tokenizer_of(vocabulary);
  if (known == nullptr) {
    fail_input(
        "{}: the pre-tokenizer \"{}\" is not supported; give token ids to \"krun logits\" instead",
        origin, vocabulary.pre_tokenizer);
  }
  return known->merging;
}

}  // namespace

Tokenizer::Tokenizer(Vocabulary vocabulary, std::string origin)
    : end_tokens_(kconv::end_tokens(vocabulary)),
      vocabulary_(with_plain_tokens(std::move(vocabulary))),
      origin_(std::move(origin)),
      words_(vocabulary_, merging_of(vocabulary_, origin_)) {
  if (const PreTokenizer* known = pre_tokenizer_of(vocabulary_)) {
    for (const std::string_view expression : known->patterns) {
      if (!expression.empty()) patterns_.emplace_back(expression);
    }
    if (known->parts_digit_bytes) lone_bytes_ = kDigitBytes;
  }
  for (Token id = 0; id < vocabulary_.tokens.size(); ++id) {
    const int32_t type = vocabulary_.types[id];
    const bool is_added =
        type == kControlToken || type == kUserDefinedToken || type == kUnknownToken;
    if (!is_added || vocabulary_.tokens[id].empty()) continue;
    const std::string text = vocabulary_.tokens[id];
    // Its marks are printed as spaces, though they match only themselves.
    if (type == kUserDefinedToken && vocabulary_.is_sentence_piece() &&
        vocabulary_.scores[id] == kAddedScore) {
      vocabulary_.tokens[id] = with_spaces(text);
    }
    added_ids_.emplace(vocabulary_.tokens[id], id);
    const TokenRules rules =
        vocabulary_.rules.contains(id) ? vocabulary_.rules.at(id) : TokenRules{};
    if (vocabulary_.whole_pieces.contains(id)) {
      whole_pieces_.add(id, text, rules);
    } else if (rules.normalized) {
      added_normalized_.add(id, normalized(text, true), rules);
    } else {
      added_as_written_.add(id, text, rules);
    }
  }
}

std::optional<Token> Tokenizer::find_added(std::string_view spelling) const {
  const auto found = added_ids_.find(spelling);
  return found == added_ids_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<Token> Tokenizer::find_special(std::string_view kind) const {
  const auto found = vocabulary_.special_ids.find(kind);
  return found == vocabulary_.special_ids.end() ? std::nullopt : std::optional(found->second);
}

// SentencePiece's mark for a space is a space here, in the tokens too.
std::string Tokenizer::normalized(std::string_view text, bool takes_prefix) const {
  std::string composed = vocabulary_.composes ? to_nfc(text) : std::string(text);
  if (!vocabulary_.is_sentence_piece()) return composed;
  const std::string spaced = with_spaces(composed);
  const SpacePrefix prefix = vocabulary_.space_prefix;
  const bool wants_prefix = (prefix == SpacePrefix::kEveryPart && !spaced.empty()) ||
                            (prefix == SpacePrefix::kDoubled && spaced.starts_with(' '));
  return (takes_prefix && wants_prefix ? " " : "") + spaced;
}

void Tokenizer::encode_words(std::string_view text, std::vector<Token>& tokens) const {
  std::vector<std::string_view> words{text};
  for (const Pattern& pattern : patterns_) {
    std::vector<std::string_view> finer;
    for (const std::string_view word : words) pattern.split(word, finer);
    words = std::move(finer);
  }
  for (std::string_view rest : words) {
    while (!rest.empty()) {
      const std::string_view word =
          rest.substr(0, std::max<size_t>(rest.find_first_of(lone_bytes_), 1));
      words_.encode(word, tokens);
      rest.remove_prefix(word.size());
    }
  }
}

void Tokenizer::encode_pieces(std::string_view text, const TokenFilter& accepts, TextPlace place,
                              std::vector<Token>& tokens) const {
  const SpacePrefix prefix = vocabulary_.space_prefix;
  const bool is_for_all = prefix == SpacePrefix::kEveryBarePart || prefix == SpacePrefix::kDoubled;
  const bool wants_prefix = (is_for_all && place != TextPlace::kAfterText) ||
                            (prefix == SpacePrefix::kFirstBarePart && place == TextPlace::kFirst);
  std::string prefixed;
  if (wants_prefix && !text.empty() && !text.starts_with(' ')) {
    prefixed = " " + std::string(text);
    text = prefixed;
  }
  for (const AddedTokens::Part& part : whole_pieces_.split(text, accepts)) {
    for (std::string_view rest = part.text; !rest.empty();) {
      const std::string_view word =
          vocabulary_.splits_at_spaces ? rest.substr(0, rest.find(' ', 1)) : rest;
      words_.encode(word, tokens);
      rest.remove_prefix(word.size());
    }
    if (part.token) tokens.push_back(*part.token);
  }
}

// The steps are those of the tokenizers library, in its order.
std::vector<Token> Tokenizer::encode(std::string_view text, const TokenFilter& accepts,
                                     TextPlace place) const {
  std::vector<Token> tokens;
  for (const AddedTokens::Part& written : added_as_written_.split(text, accepts)) {
    const std::string normal = normalized(written.text, place != TextPlace::kAfterText);
    for (const AddedTokens::Part& part : added_normalized_.split(normal, accepts)) {
      if (vocabulary_.is_sentence_piece()) {
        encode_pieces(part.text, accepts, place, tokens);
      } else {
        encode_words(part.text, tokens);
      }
      if (part.token) tokens.push_back(*part.token);
      place = TextPlace::kAfterToken;
    }
    if (written.token) tokens.push_back(*written.token);
  }
  return tokens;
}

std::vector<Token> Tokenizer::encode(std::string_view text) const {
  return encode(text, [](Token) { return true; });
}

std::vector<Token> Tokenizer::encode_plain(std::string_view text, TextPlace place) const {
  return encode(text, [&](Token id) { return vocabulary_.types[id] == kUserDefinedToken; }, place);
}

std::optional<Token> Tokenizer::added_bos() const {
  return vocabulary_.adds_bos ? find_special("bos") : std::nullopt;
}

std::vector<Token> Tokenizer::encode_prompt(std::string_view text) const {
  std::vector<Token> tokens = encode(text);
  const std::optional<Token> bos = find_special("bos");
  if (bos && (tokens.empty() || (vocabulary_.adds_bos && tokens.front() != *bos))) {
    tokens.insert(tokens.begin(), *bos);
  }
  if (tokens.empty()) {
    fail_usage("{}: has no BOS token to start from; give a prompt with -p", origin_);
  }
  const std::optional<Token> eos = find_special("eos");
  if (eos && vocabulary_.adds_eos && !text.empty()) tokens.push_back(*eos);
  return tokens;
}

std::string_view Tokenizer::bytes_of(Token token) const {
  const int32_t type = token < vocabulary_.types.size() ? vocabulary_.types[token] : kUnusedToken;
  const bool is_silent = type == kControlToken || type == kUnusedToken || type == kUnknownToken;
  return is_silent ? std::string_view() : vocabulary_.tokens[token];
}

}  // namespace kconv
