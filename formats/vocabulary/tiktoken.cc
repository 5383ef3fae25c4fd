// tiktoken.model: one "base64(bytes) rank" a line. The rank is the token's id.
#include <algorithm>
#include <unordered_map>

#include "formats/limits.h"
#include "formats/vocabulary/byte_map.h"
#include "formats/vocabulary/pair_merging.h"
#include "formats/vocabulary/plain_text.h"
#include "formats/vocabulary/token_files.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Empty if the text is not base64.
std::string from_base64(std::string_view text) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  uint32_t pending = 0;
  int pending_bits = 0;
  for (const char c : text.substr(0, text.find_last_not_of('=') + 1)) {
    const size_t digit = kDigits.find(c);
    if (digit == std::string_view::npos) return "";
    pending = pending << 6 | digit;
    pending_bits += 6;
    if (pending_bits < 8) continue;
    pending_bits -= 8;
    bytes += static_cast<char>(pending >> pending_bits);
  }
  return bytes;
}

std::vector<std::string> read_ranks(const InputFile& input) {
  constexpr std::string_view kBlanks = " \t";
  const std::string text = read_plain_text(input);
  std::string_view rest = text;
  std::vector<std::string> tokens;
  for (size_t line_number = 1; !rest.empty(); ++line_number) {
    std::string_view line = take_line(rest);
    line = line.substr(0, line.find_last_not_of(kBlanks) + 1);
    if (line.empty()) continue;
    std::string bytes = from_base64(line.substr(0, line.find_first_of(kBlanks)));
    if (bytes.empty() ||
        line.substr(line.find_last_of(kBlanks) + 1) != std::to_string(tokens.size())) {
      fail_input(
          "{}: line {} is not a base64 token followed by the rank {}; download this file again",
          input.path, line_number, tokens.size());
    }
    kTokenLimit.check(tokens.size() + 1, input.path);
    tokens.push_back(std::move(bytes));
  }
  if (tokens.size() < 256) {
    fail_input("{}: has {} tokens, too few for one of each byte; download this file again",
               input.path, tokens.size());
  }
  return tokens;
}

// A token's merge is the last step of encoding its own bytes with the tokens ranked before it.
std::vector<std::string> derive_merges(const std::vector<std::string>& tokens) {
  std::unordered_map<std::string_view, uint32_t> earlier;
  std::vector<std::string> merges;
  for (const std::string& token : tokens) {
    const std::vector<std::string_view> parts =
        merge_pairs(token, [&](std::string_view left, std::string_view right) {
          const auto found = earlier.find({left.data(), left.size() + right.size()});
          return found == earlier.end() ? std::nullopt : std::optional(found->second);
        });
    if (parts.size() == 2) merges.push_back(spell_bytes(parts[0]) + ' ' + spell_bytes(parts[1]));
    earlier.emplace(token, earlier.size());
  }
  return merges;
}

}  // namespace

// A file that ends after any line is well formed. The special tokens show where it should end.
void refuse_cut_ranks(const InputFile& input, size_t rank_count, const Json& settings,
                      size_t unused_ids) {
  std::set<uint64_t> ids;
  for (const std::string& key : settings["added_tokens_decoder"].keys()) {
    if (const auto id = token_id_of(Json(Json::Kind::kNumber, key))) ids.insert(*id);
  }
  if (ids.empty() || *ids.begin() <= rank_count + unused_ids) return;
  fail_input(
      "{}: is cut short, with {} tokens where the special ones begin at {}; download this file "
      "again",
      input.path, rank_count, *ids.begin());
}

void read_tiktoken(const InputFile& input, const Json& settings, Vocabulary& vocabulary) {
  const std::vector<std::string> tokens = read_ranks(input);
  refuse_cut_ranks(input, tokens.size(), settings, 0);
  for (size_t id = 0; id < tokens.size(); ++id) {
    set_token(vocabulary, input.path, id, spell_bytes(tokens[id]), kNormalToken);
  }
  vocabulary.merges = derive_merges(tokens);
  // The file has no pattern; Kimi is the model that ships its vocabulary under this name.
  if (vocabulary.pre_tokenizer.empty()) vocabulary.pre_tokenizer = "kimi-k2";
}

void name_reserved_tokens(Vocabulary& vocabulary) {
  std::vector<int32_t>& types = vocabulary.types;
  const size_t ranks = types.rend() - std::find(types.rbegin(), types.rend(), kNormalToken);
  for (size_t id = ranks; id < std::min(ranks + kReservedTokens, types.size()); ++id) {
    if (types[id] != kUnusedToken) continue;
    vocabulary.tokens[id] = fmt::format("<|reserved_token_{}|>", id);
    types[id] = kControlToken;
  }
}

}  // namespace kconv
