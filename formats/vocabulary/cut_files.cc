#include "formats/vocabulary/cut_files.h"

#include <algorithm>
#include <charconv>
#include <unordered_map>

#include "formats/limits.h"
#include "formats/vocabulary/byte_map.h"
#include "formats/vocabulary/jinja_blocks.h"
#include "formats/vocabulary/plain_text.h"
#include "formats/vocabulary/protobuf.h"
#include "formats/vocabulary/token_files.h"
#include "quant/error.h"

namespace kconv {
namespace {

[[noreturn]] void refuse_cut_file(const InputFile& input) {
  fail_input("{}: is cut short; download this file again", input.path);
}

// Ranks may have gaps. A last line that lost its end leaves fewer of them than lines.
void expect_whole_ranks(const InputFile& input, const Json& settings, size_t unused_ids) {
  const std::string text = read_plain_text(input);
  size_t line_count = 0;
  size_t rank_count = 0;
  for (std::string_view rest = text; !rest.empty();) {
    std::string_view line = take_line(rest);
    line = line.substr(0, line.find_last_not_of(" \t") + 1);
    if (line.empty()) continue;
    ++line_count;
    const size_t blank = line.find_last_of(" \t");
    if (blank == std::string_view::npos) continue;
    size_t rank = 0;
    std::from_chars(line.data() + blank + 1, line.data() + line.size(), rank);
    rank_count = std::max(rank_count, rank + 1);
  }
  if (line_count < 256 || rank_count < line_count) refuse_cut_file(input);
  refuse_cut_ranks(input, rank_count, settings, unused_ids);
}

// SentencePiece writes its pieces first and its normalizer after them.
bool has_normalizer_spec(std::string_view message) {
  constexpr uint64_t kNormalizerSpec = 3;
  const std::optional<std::vector<ProtobufField>> fields = parse_protobuf(message);
  return fields && std::ranges::count(*fields, kNormalizerSpec, &ProtobufField::number) != 0;
}

// A byte-level vocabulary may have tokens that no merge makes, such as RoBERTa's madeupword0000.
// The token of a merge that was lost is one step from two that can be made.
void expect_whole_merges(const Checkpoint& checkpoint, const InputFile& input,
                         const Json& settings) {
  const Json ids = checkpoint.companion_json("vocab.json");
  std::unordered_map<std::string_view, bool> is_made(ids.keys().size());
  for (const std::string& token : ids.keys()) {
    is_made[token] = unspell_bytes(token).value_or("").size() == 1;
  }
  const std::string text = read_plain_text(input);
  std::string_view last;
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view line = take_line(rest);
    if (!line.empty()) last = line;
    const auto token = is_made.find(replace_all(line, " ", ""));
    if (token != is_made.end() && line.find(' ') != std::string_view::npos) token->second = true;
  }
  if (!last.empty() && !last.starts_with("#version") &&
      std::min(last.find(' '), last.size()) + 1 >= last.size()) {
    refuse_cut_file(input);
  }
  if (!is_made.contains(spell_bytes(" "))) return;

  const Json added = checkpoint.companion_json("added_tokens.json");
  for (const std::string& token : added.keys()) is_made.erase(token);
  for (const Json& token : settings["added_tokens_decoder"].items()) {
    is_made.erase(spelling_of(token));
  }
  const auto can_make = [&](std::string_view token) {
    const auto found = is_made.find(token);
    return found != is_made.end() && found->second;
  };
  for (const auto& [token, has_merge] : is_made) {
    if (has_merge || token.starts_with('<') || token.starts_with('[')) continue;
    for (size_t at = 1; at < token.size(); ++at) {
      if (can_make(token.substr(0, at)) && can_make(token.substr(at))) refuse_cut_file(input);
    }
  }
}

}  // namespace

void expect_whole_companion(const Checkpoint& checkpoint, const InputFile& input) {
  const std::string& name = input.name;
  if (!is_loaded_companion(name) || name == "modules.json") return;
  if (name.ends_with(".json")) return expect_json_object(kJsonFileLimit, input);
  if (name.ends_with(".jinja")) {
    const std::string text = read_plain_text(input);
    if (ends_unclosed(text)) refuse_cut_file(input);
    if (!text.empty()) return;
    fail_input("{}: is cut short; download this file again, or delete it if the model has none",
               input.path);
  }
  const Json settings = checkpoint.companion_json(kTokenizerSettingsName);
  const bool has_json = checkpoint.companion("tokenizer.json") != nullptr;
  if (name == "merges.txt" && !has_json) {
    expect_whole_merges(checkpoint, input, settings);
  } else if (name == "tiktoken.model" && is_kimis(checkpoint, settings)) {
    expect_whole_ranks(input, settings, 0);
  } else if (name == "tiktoken.model" && !has_json) {
    expect_whole_ranks(input, settings, kReservedTokens);
  } else if (name == "tokenizer.model") {
    // krun and llama.cpp's converter read a SentencePiece model beside a tokenizer.json too.
    const std::string bytes = read_within(kTokenFileLimit, *input.file, input.path);
    const bool is_pieces = bytes.empty() || bytes.front() == '\n' || bytes.front() == '\0';
    if (is_pieces && !has_normalizer_spec(bytes)) refuse_cut_file(input);
    if (bytes.starts_with("IQ== 0") && !has_json) {
      expect_whole_ranks(input, settings, kReservedTokens);
    }
  }
}

}  // namespace kconv
