// Putting tokens in their places.
#include "formats/vocabulary/token_files.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include "formats/limits.h"
#include "formats/vocabulary/pair_merging.h"
#include "formats/vocabulary/plain_text.h"
#include "quant/error.h"

namespace kconv {
namespace {

std::unordered_map<std::string, uint32_t> last_ranks_of(const std::vector<std::string>& merges) {
  std::unordered_map<std::string, uint32_t> ranks(merges.size());
  for (uint32_t rank = 0; rank < merges.size(); ++rank) ranks[merges[rank]] = rank;
  return ranks;
}

}  // namespace

std::optional<uint64_t> token_id_of(const Json& value) {
  const double number = value.number().value_or(-1);
  if (number < 0 || number > UINT32_MAX || number != std::floor(number)) return std::nullopt;
  return static_cast<uint64_t>(number);
}

std::optional<uint32_t> find_token(const Vocabulary& vocabulary, const Json& token) {
  const uint64_t id = token.is_string() ? std::ranges::find(vocabulary.tokens, token.text()) -
                                              vocabulary.tokens.begin()
                                        : token_id_of(token).value_or(UINT64_MAX);
  if (id >= vocabulary.tokens.size()) return std::nullopt;
  return static_cast<uint32_t>(id);
}

void set_token(Vocabulary& vocabulary, const std::string& origin, std::optional<uint64_t> id,
               std::string text, int32_t type) {
  if (text.empty()) fail_input("{}: has an empty token; download this file again", origin);
  kTokenBytesLimit.check(text.size(), origin);
  if (!id || *id >= vocabulary.tokens.size()) {
    fail_input(
        "{}: token \"{}\" has no id among the model's {} tokens; use the tokenizer that came "
        "with these weights",
        origin, text, vocabulary.tokens.size());
  }
  vocabulary.tokens[*id] = std::move(text);
  vocabulary.types[*id] = type;
}

void set_normal_tokens(Vocabulary& vocabulary, const std::string& origin, const Json& ids) {
  for (size_t i = 0; i < ids.keys().size(); ++i) {
    const std::optional<uint64_t> id = token_id_of(ids.items()[i]);
    if (id && *id < vocabulary.types.size() && vocabulary.types[*id] != kUnusedToken) {
      fail_input("{}: gives the id {} to both \"{}\" and \"{}\"; download this file again", origin,
                 *id, vocabulary.tokens[*id], ids.keys()[i]);
    }
    set_token(vocabulary, origin, id, ids.keys()[i], kNormalToken);
  }
}

void check_merges(const Vocabulary& vocabulary, const std::string& origin) {
  const std::unordered_set<std::string_view> tokens(vocabulary.tokens.begin(),
                                                    vocabulary.tokens.end());
  for (size_t rank = 0; rank < vocabulary.merges.size(); ++rank) {
    std::string_view right = vocabulary.merges[rank];
    const std::string left(right.substr(0, right.find(' ')));
    right.remove_prefix(std::min(left.size() + 1, right.size()));
    if (tokens.contains(left) && tokens.contains(right) &&
        tokens.contains(left + std::string(right))) {
      continue;
    }
    fail_input("{}: merge {} does not join two tokens into a third; download the tokenizer again",
               origin, rank + 1);
  }
}

void drop_repeated_merges(Vocabulary& vocabulary) {
  const auto ranks = last_ranks_of(vocabulary.merges);
  if (ranks.size() == vocabulary.merges.size()) return;
  std::vector<std::string> kept;
  for (uint32_t rank = 0; rank < vocabulary.merges.size(); ++rank) {
    if (ranks.at(vocabulary.merges[rank]) == rank) kept.push_back(vocabulary.merges[rank]);
  }
  vocabulary.merges = std::move(kept);
}

bool merges_make_every_token(const Vocabulary& vocabulary) {
  const auto ranks = last_ranks_of(vocabulary.merges);
  const auto rank_of = [&](std::string_view left, std::string_view right) {
    const auto found = ranks.find(fmt::format("{} {}", left, right));
    return found == ranks.end() ? std::nullopt : std::optional(found->second);
  };
  for (size_t id = 0; id < vocabulary.tokens.size(); ++id) {
    if (vocabulary.types[id] != kNormalToken) continue;
    if (merge_pairs(vocabulary.tokens[id], rank_of, true).size() != 1) return false;
  }
  return true;
}

void set_whole_piece(Vocabulary& vocabulary, uint32_t id) {
  vocabulary.tokens[id] = with_spaces(vocabulary.tokens[id]);
  vocabulary.types[id] = kUserDefinedToken;
  vocabulary.whole_pieces.insert(id);
}

void start_sentence_piece(Vocabulary& vocabulary, const std::string& origin) {
  if (!vocabulary.pre_tokenizer.empty() && vocabulary.pre_tokenizer != "default") {
    fail_usage(
        "{}: is a SentencePiece vocabulary, which has no pre-tokenizer; leave out "
        "--pre-tokenizer",
        origin);
  }
  vocabulary.pre_tokenizer = "default";
  vocabulary.scores.assign(vocabulary.tokens.size(), -10000);
}

}  // namespace kconv
