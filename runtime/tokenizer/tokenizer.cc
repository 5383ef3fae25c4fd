#include "runtime/tokenizer/tokenizer.h"

#include <algorithm>

#include "formats/vocabulary/byte_map.h"
#include "formats/vocabulary/pair_merging.h"
#include "quant/error.h"

namespace kconv {
namespace {

uint64_t pair_key(Token left, Token right) { return uint64_t{left} << 32 | right; }

}  // namespace

Tokenizer::Tokenizer(Vocabulary vocabulary, std::string origin)
    : vocabulary_(std::move(vocabulary)), origin_(std::move(origin)) {
  const PreTokenizer* known = find_pre_tokenizer(vocabulary_.pre_tokenizer);
  if (known == nullptr) {
    fail_input(
        "{}: the pre-tokenizer \"{}\" is not supported; give token ids to \"krun logits\" instead",
        origin_, vocabulary_.pre_tokenizer);
  }
  merging_ = known->merging;
  for (const std::string_view expression : known->patterns) {
    if (!expression.empty()) patterns_.emplace_back(expression);
  }

  for (Token id = 0; id < vocabulary_.tokens.size(); ++id) {
    std::string& text = vocabulary_.tokens[id];
    if (vocabulary_.types[id] == kNormalToken) {
      text = unspell_bytes(text).value_or(text);
      normal_tokens_.emplace(text, id);
    } else if (vocabulary_.types[id] != kUnusedToken && !text.empty()) {
      added_by_first_byte_[static_cast<uint8_t>(text.front())].push_back(id);
    }
  }
  for (std::vector<Token>& added : added_by_first_byte_) {
    std::ranges::stable_sort(added, std::greater(),
                             [&](Token id) { return vocabulary_.tokens[id].size(); });
  }
  if (merging_ != Merging::kByTokenRank) index_merges();
}

void Tokenizer::index_merges() {
  for (uint32_t rank = 0; rank < vocabulary_.merges.size(); ++rank) {
    const std::string_view merge = vocabulary_.merges[rank];
    const size_t space = merge.find(' ');
    const std::optional<Token> left = find(unspell_bytes(merge.substr(0, space)).value_or(""));
    const std::optional<Token> right = find(unspell_bytes(merge.substr(space + 1)).value_or(""));
    if (left && right) merge_ranks_.emplace(pair_key(*left, *right), rank);
  }
}

std::optional<Token> Tokenizer::find(std::string_view bytes) const {
  const auto found = normal_tokens_.find(bytes);
  return found == normal_tokens_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<Token> Tokenizer::find_added(std::string_view spelling) const {
  if (spelling.empty()) return std::nullopt;
  for (const Token id : added_by_first_byte_[static_cast<uint8_t>(spelling.front())]) {
    if (vocabulary_.tokens[id] == spelling) return id;
  }
  return std::nullopt;
}

void Tokenizer::encode_word(std::string_view word, std::vector<Token>& tokens) const {
  if (const std::optional<Token> whole = find(word); whole && merging_ != Merging::kListed) {
    tokens.push_back(*whole);
    return;
  }
  const auto rank_of = [&](std::string_view left,
                           std::string_view right) -> std::optional<uint32_t> {
    if (merging_ == Merging::kByTokenRank) return find({left.data(), left.size() + right.size()});
    const auto rank =
        merge_ranks_.find(pair_key(find(left).value_or(-1), find(right).value_or(-1)));
    return rank == merge_ranks_.end() ? std::nullopt : std::optional(rank->second);
  };
  // Some vocabularies lack a few control bytes, and their own tokenizers drop those too.
  for (const std::string_view part : merge_pairs(word, rank_of)) {
    if (const std::optional<Token> token = find(part)) tokens.push_back(*token);
  }
}

void Tokenizer::encode_words(std::string_view text, std::vector<Token>& tokens) const {
  std::vector<std::string_view> words{text};
  for (const Pattern& pattern : patterns_) {
    std::vector<std::string_view> finer;
    for (const std::string_view word : words) pattern.split(word, finer);
    words = std::move(finer);
  }
  for (const std::string_view word : words) encode_word(word, tokens);
}

std::vector<Token> Tokenizer::encode(std::string_view text,
                                     const std::function<bool(Token)>& accepts) const {
  std::vector<Token> tokens;
  for (size_t at = 0; at < text.size();) {
    const std::vector<Token>& candidates = added_by_first_byte_[static_cast<uint8_t>(text[at])];
    const auto added = std::ranges::find_if(candidates, [&](Token id) {
      return text.substr(at).starts_with(vocabulary_.tokens[id]) && accepts(id);
    });
    if (added == candidates.end()) {
      ++at;
      continue;
    }
    encode_words(text.substr(0, at), tokens);
    tokens.push_back(*added);
    text.remove_prefix(at + vocabulary_.tokens[*added].size());
    at = 0;
  }
  encode_words(text, tokens);
  return tokens;
}

std::vector<Token> Tokenizer::encode(std::string_view text) const {
  return encode(text, [](Token) { return true; });
}

std::vector<Token> Tokenizer::encode_plain(std::string_view text) const {
  return encode(text, [&](Token id) { return vocabulary_.types[id] == kUserDefinedToken; });
}

std::optional<Token> Tokenizer::added_bos() const {
  const auto bos = vocabulary_.special_ids.find("bos");
  if (!vocabulary_.adds_bos || bos == vocabulary_.special_ids.end()) return std::nullopt;
  return bos->second;
}

std::vector<Token> Tokenizer::encode_prompt(std::string_view text) const {
  std::vector<Token> tokens = encode(text);
  const auto bos = vocabulary_.special_ids.find("bos");
  if (bos != vocabulary_.special_ids.end() &&
      (tokens.empty() || (vocabulary_.adds_bos && tokens.front() != bos->second))) {
    tokens.insert(tokens.begin(), bos->second);
  }
  if (tokens.empty()) {
    fail_usage("{}: has no BOS token to start from; give a prompt with -p", origin_);
  }
  return tokens;
}

std::string_view Tokenizer::bytes_of(Token token) const {
  const int32_t type = token < vocabulary_.types.size() ? vocabulary_.types[token] : kUnusedToken;
  return type == kControlToken || type == kUnusedToken ? std::string_view()
                                                       : vocabulary_.tokens[token];
}

bool Tokenizer::ends_generation(Token token) const {
  static constexpr std::array<std::string_view, 7> kSpellings{
      "<|im_end|>", "<|eot_id|>", "<|endoftext|>", "<|end_of_text|>", "</s>", "[EOS]", "[EOT]"};
  for (const auto& [kind, id] : vocabulary_.special_ids) {
    if (id == token && (kind == "eos" || kind == "eot")) return true;
  }
  return token < vocabulary_.types.size() && vocabulary_.types[token] == kControlToken &&
         std::ranges::count(kSpellings, vocabulary_.tokens[token]) != 0;
}

}  // namespace kconv
