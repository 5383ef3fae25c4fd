// A vocabulary as GGUF keys.
#include <algorithm>
#include <cctype>

#include "formats/limits.h"
#include "formats/vocabulary/byte_map.h"
#include "formats/vocabulary/end_tokens.h"
#include "formats/vocabulary/plain_text.h"
#include "formats/vocabulary/pre_tokenizers.h"
#include "formats/vocabulary/vocabulary.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::string_view kDs4Model = "kimi-k3-tiktoken";
constexpr std::string_view kScoresKey = "tokenizer.ggml.scores";
constexpr std::string_view kSpacePrefixKey = "tokenizer.ggml.add_space_prefix";
constexpr std::string_view kSuppressedKey = "tokenizer.ggml.suppress_tokens";
constexpr std::string_view kAddsBosKey = "tokenizer.ggml.add_bos_token";
constexpr std::string_view kAddsEosKey = "tokenizer.ggml.add_eos_token";

// What llama.cpp's converter says of the model, though llama.cpp does not act on it here.
constexpr std::string_view kStockComposesKey = "tokenizer.ggml.normalizer.nfc";
constexpr std::string_view kStockSchemeKey = "tokenizer.ggml.metaspace.prepend_scheme";

// What llama.cpp has no key for. Each is written only where its absence would mean something else.
constexpr std::string_view kComposesKey = "kconv.tokenizer.nfc";
constexpr std::string_view kSchemeKey = "kconv.tokenizer.prepend_scheme";
constexpr std::string_view kSplitKey = "kconv.tokenizer.split";
constexpr std::string_view kPieceMergesKey = "kconv.tokenizer.merges";
constexpr std::string_view kPrintedKey = "kconv.tokenizer.user_defined_ids";
constexpr std::string_view kWholePiecesKey = "kconv.tokenizer.whole_piece_ids";

constexpr std::array<std::pair<std::string_view, SpacePrefix>, 3> kSchemes{
    {{"always", SpacePrefix::kEveryBarePart},
     {"first", SpacePrefix::kFirstBarePart},
     {"doubled", SpacePrefix::kDoubled}}};

std::string rule_key(std::string_view rule) { return fmt::format("kconv.tokenizer.{}_ids", rule); }

std::string id_key(std::string_view kind) {
  return fmt::format("tokenizer.ggml.{}_token_id", kind);
}

std::vector<std::string> strings_at(const GgufMetadata& metadata, std::string_view key) {
  const std::vector<std::string_view> views = metadata.strings(key);
  return {views.begin(), views.end()};
}

// Less any beyond the `count` tokens, as in llama.cpp.
std::set<uint32_t> ids_at(const GgufMetadata& metadata, std::string_view key, size_t count) {
  std::set<uint32_t> ids;
  if (!metadata.has(key)) return ids;
  for (const uint32_t id : metadata.i32s(key)) {
    if (id < count) ids.insert(id);
  }
  return ids;
}

void write_ids(std::string_view key, const std::set<uint32_t>& ids, GgufMetadata& metadata) {
  if (!ids.empty()) metadata.set_i32s(key, std::vector<int32_t>(ids.begin(), ids.end()));
}

// Without the key all are 0, as in llama.cpp.
std::vector<float> read_scores(const GgufMetadata& metadata, size_t count) {
  std::vector<float> scores(count);
  const auto entry = std::ranges::find(metadata.entries(), kScoresKey, &GgufMetadata::Entry::key);
  if (entry == metadata.entries().end()) return scores;
  const std::string head = GgufMetadata::array_head(GgufType::kFloat32, count);
  if (entry->type != GgufType::kArray || !entry->encoded.starts_with(head)) {
    fail_input("{}: key \"{}\" is not an f32 for each of {} tokens; convert the model again",
               metadata.origin(), kScoresKey, count);
  }
  for (size_t id = 0; id < count; ++id) {
    scores[id] = load<float>(&entry->encoded[head.size() + sizeof(float) * id]);
  }
  return scores;
}

Vocabulary read_piece_keys(const GgufMetadata& metadata) {
  Vocabulary vocabulary{.pre_tokenizer = "default",
                        .tokens = strings_at(metadata, "tokenizer.ggml.tokens"),
                        .types = metadata.i32s("tokenizer.ggml.token_type"),
                        .splits_at_spaces = metadata.flag(kSplitKey, false),
                        .adds_bos = true};
  vocabulary.scores = read_scores(metadata, vocabulary.tokens.size());
  if (metadata.has(kPieceMergesKey)) vocabulary.merges = strings_at(metadata, kPieceMergesKey);
  const std::string_view scheme = metadata.string(kSchemeKey, metadata.string(kStockSchemeKey, ""));
  if (metadata.flag(kSpacePrefixKey, true) && scheme != "never") {
    vocabulary.space_prefix = SpacePrefix::kEveryPart;
    for (const auto& [name, prefix] : kSchemes) {
      if (scheme == name) vocabulary.space_prefix = prefix;
    }
  }
  vocabulary.whole_pieces = ids_at(metadata, kWholePiecesKey, vocabulary.tokens.size());
  // llama.cpp's defaults.
  if (vocabulary.tokens.size() > 2) {
    vocabulary.special_ids = {{"unknown", 0}, {"bos", 1}, {"eos", 2}};
  }
  return vocabulary;
}

void write_piece_keys(const Vocabulary& vocabulary, GgufMetadata& metadata) {
  metadata.set_f32s(kScoresKey, vocabulary.scores);
  metadata.set_bool(kSpacePrefixKey, vocabulary.space_prefix != SpacePrefix::kNone);
  for (const auto& [name, prefix] : kSchemes) {
    if (vocabulary.space_prefix == prefix) metadata.set_string(kSchemeKey, name);
  }
  write_ids(kWholePiecesKey, vocabulary.whole_pieces, metadata);
  if (vocabulary.splits_at_spaces) metadata.set_bool(kSplitKey, true);
  if (!vocabulary.merges.empty()) metadata.set_strings(kPieceMergesKey, vocabulary.merges);
}

void read_rule_keys(const GgufMetadata& metadata, Vocabulary& vocabulary) {
  for (const auto& [name, rule] : kTokenRules) {
    if (!metadata.has(rule_key(name))) continue;
    for (const uint32_t id : metadata.i32s(rule_key(name))) {
      if (id >= vocabulary.tokens.size()) {
        fail_input("{}: key \"{}\" names token {}, of {}; convert the model again",
                   metadata.origin(), rule_key(name), id, vocabulary.tokens.size());
      }
      vocabulary.rules[id].*rule = true;
    }
  }
}

void write_rule_keys(const Vocabulary& vocabulary, GgufMetadata& metadata) {
  for (const auto& [name, rule] : kTokenRules) {
    std::set<uint32_t> ids;
    for (const auto& [id, rules] : vocabulary.rules) {
      if (rules.*rule) ids.insert(id);
    }
    write_ids(rule_key(name), ids, metadata);
  }
}

void write_template_keys(const Vocabulary& vocabulary, GgufMetadata& metadata) {
  std::vector<std::string> other_names;
  for (const auto& [name, text] : vocabulary.chat_templates) {
    if (name == "default") {
      metadata.set_string("tokenizer.chat_template", text);
      continue;
    }
    std::string& key = other_names.emplace_back(name);
    std::replace_if(key.begin(), key.end(), [](uint8_t c) { return std::isalnum(c) == 0; }, '_');
    metadata.set_string("tokenizer.chat_template." + key, text);
  }
  if (!other_names.empty()) metadata.set_strings("tokenizer.chat_templates", other_names);
}

bool composes_by_default(const Vocabulary& vocabulary) {
  const PreTokenizer* known = pre_tokenizer_of(vocabulary);
  return known != nullptr && known->composes;
}

void refuse_unnamed_ends(const Vocabulary& vocabulary, const GgufMetadata& metadata) {
  if (vocabulary.unnamed_end_ids.empty()) return;
  const uint32_t id = *vocabulary.unnamed_end_ids.begin();
  fail_input(
      "{}: the model has more end tokens than a GGUF can name, and would run on past {}, token {}; "
      "take those that it can do without out of eos_token_id, here or in generation_config.json",
      metadata.origin(), vocabulary.tokens[id], id);
}

void refuse_other_steps(const GgufMetadata& metadata, const Vocabulary& vocabulary) {
  const auto refuse_if = [&](bool is_set, std::string_view key) {
    if (!is_set) return;
    fail_input(
        "{}: key \"{}\" changes the text in a way that is not supported; give token ids to \"krun "
        "logits\" instead",
        metadata.origin(), key);
  };
  for (const char* key :
       {"tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.strip_accents"}) {
    refuse_if(metadata.flag(key, false), key);
  }
  refuse_if(!vocabulary.is_sentence_piece() && metadata.string(kStockSchemeKey, "never") != "never",
            kStockSchemeKey);
}

Vocabulary read_ds4_tokens(const GgufMetadata& metadata) {
  Vocabulary vocabulary{.pre_tokenizer = "kimi-k2",
                        .tokens = strings_at(metadata, "tokenizer.ggml.tokens")};
  vocabulary.types.assign(vocabulary.tokens.size(), kControlToken);
  for (size_t id = 0; id + kReservedTokens < vocabulary.tokens.size(); ++id) {
    vocabulary.tokens[id] = spell_bytes(vocabulary.tokens[id]);
    vocabulary.types[id] = kNormalToken;
  }
  for (const uint32_t id : ids_at(metadata, kPrintedKey, vocabulary.tokens.size())) {
    vocabulary.types[id] = kUserDefinedToken;
  }
  return vocabulary;
}

Vocabulary read_tokens(const GgufMetadata& metadata) {
  const std::string_view model = metadata.string("tokenizer.ggml.model");
  if (metadata.has("tokenizer.ggml.tokens")) {
    kTokenLimit.check(metadata.array_size("tokenizer.ggml.tokens"), metadata.origin());
  }
  if (model == kDs4Model) return read_ds4_tokens(metadata);
  if (model == "llama") return read_piece_keys(metadata);
  if (model != "gpt2") {
    fail_input(
        "{}: has a \"{}\" vocabulary, and only byte-level BPE and SentencePiece BPE are "
        "supported; give token ids to \"krun logits\" instead",
        metadata.origin(), model);
  }
  Vocabulary vocabulary{.pre_tokenizer = std::string(metadata.string("tokenizer.ggml.pre")),
                        .tokens = strings_at(metadata, "tokenizer.ggml.tokens"),
                        .types = metadata.i32s("tokenizer.ggml.token_type")};
  const PreTokenizer* known = pre_tokenizer_of(vocabulary);
  vocabulary.adds_bos = known != nullptr && known->adds_bos;
  if (known == nullptr || known->merging != Merging::kByTokenRank ||
      metadata.has("tokenizer.ggml.merges")) {
    vocabulary.merges = strings_at(metadata, "tokenizer.ggml.merges");
  }
  return vocabulary;
}

}  // namespace

void write_ds4_special_ids(const Vocabulary& vocabulary, GgufMetadata& metadata) {
  metadata.set_string("tokenizer.ggml.model", kDs4Model);
  for (const char* kind : {"bos", "eos", "padding"}) {
    const auto id = vocabulary.special_ids.find(kind);
    if (id == vocabulary.special_ids.end()) {
      fail_input("{}: names no {} token; restore the model's own config", metadata.origin(), kind);
    }
    metadata.set_u32(id_key(kind), id->second);
  }
  // Kimi's own settings need none of these.
  refuse_unnamed_ends(vocabulary, metadata);
  for (const auto& [kind, id] : vocabulary.special_ids) {
    if (std::ranges::count(kEndKinds, kind) != 0 && !is_well_known_end(vocabulary, id)) {
      metadata.set_u32(id_key(kind), id);
    }
  }
  if (vocabulary.adds_bos) metadata.set_bool(kAddsBosKey, true);
  if (vocabulary.adds_eos) metadata.set_bool(kAddsEosKey, true);
  write_ids(kSuppressedKey, vocabulary.suppressed_ids, metadata);
}

void write_ds4_tokens(const Vocabulary& vocabulary, GgufMetadata& metadata) {
  const size_t ranks = std::ranges::count(vocabulary.types, kNormalToken);
  if (ranks + kReservedTokens != vocabulary.tokens.size()) {
    fail_input(
        "{}: calls for {} tokens, but the tokenizer has {} and {} special ones; use the "
        "tiktoken.model that came with these weights",
        metadata.origin(), vocabulary.tokens.size(), ranks, kReservedTokens);
  }
  std::vector<std::string> tokens = vocabulary.tokens;
  for (size_t id = 0; id < ranks; ++id) tokens[id] = unspell_bytes(tokens[id]).value_or(tokens[id]);
  if (vocabulary.pre_tokenizer != "kimi-k2") {
    fail_input(
        "{}: has the pre-tokenizer {}, and a Kimi K3 spine has only Kimi's; use \"kconv quantize\"",
        metadata.origin(), vocabulary.pre_tokenizer);
  }
  metadata.set_strings("tokenizer.ggml.tokens", tokens);
  // Only a fine-tune needs the rest. Moonshot's own tags, such as <|sep|>, count as control tokens.
  std::set<uint32_t> printed;
  for (uint32_t id = ranks; id < tokens.size(); ++id) {
    if (vocabulary.types[id] == kUserDefinedToken &&
        !has_word("<|open|> <|close|> <|sep|>", tokens[id])) {
      printed.insert(id);
    }
  }
  write_ids(kPrintedKey, printed, metadata);
  if (vocabulary.composes) metadata.set_bool(kComposesKey, true);
  write_rule_keys(vocabulary, metadata);
  write_template_keys(vocabulary, metadata);
}

void write_vocabulary(const Vocabulary& vocabulary, GgufMetadata& metadata) {
  refuse_unnamed_ends(vocabulary, metadata);
  metadata.set_string("tokenizer.ggml.model", vocabulary.is_sentence_piece() ? "llama" : "gpt2");
  metadata.set_string("tokenizer.ggml.pre", vocabulary.pre_tokenizer);
  metadata.set_strings("tokenizer.ggml.tokens", vocabulary.tokens);
  metadata.set_i32s("tokenizer.ggml.token_type", vocabulary.types);
  if (vocabulary.is_sentence_piece()) {
    write_piece_keys(vocabulary, metadata);
  } else {
    metadata.set_strings("tokenizer.ggml.merges", vocabulary.merges);
  }
  if (vocabulary.composes != composes_by_default(vocabulary)) {
    metadata.set_bool(kComposesKey, vocabulary.composes);
  }
  write_rule_keys(vocabulary, metadata);
  for (const auto& [kind, id] : vocabulary.special_ids) metadata.set_u32(id_key(kind), id);
  metadata.set_bool(kAddsBosKey, vocabulary.adds_bos);
  metadata.set_bool(kAddsEosKey, vocabulary.adds_eos);
  write_ids(kSuppressedKey, vocabulary.suppressed_ids, metadata);
  write_template_keys(vocabulary, metadata);
}

Vocabulary read_vocabulary(const GgufMetadata& metadata) {
  Vocabulary vocabulary = read_tokens(metadata);
  if (vocabulary.types.size() != vocabulary.tokens.size()) {
    fail_input("{}: has {} tokens but {} token types; convert the model again", metadata.origin(),
               vocabulary.tokens.size(), vocabulary.types.size());
  }
  for (const std::string& token : vocabulary.tokens) {
    kTokenBytesLimit.check(token.size(), metadata.origin());
  }
  refuse_other_steps(metadata, vocabulary);
  const auto read_id = [&](std::string_view kind) {
    const uint64_t id = metadata.count(id_key(kind), UINT64_MAX);
    if (id < vocabulary.tokens.size()) {
      vocabulary.special_ids[std::string(kind)] = static_cast<uint32_t>(id);
    }
  };
  for (const char* kind : {"bos", "unknown", "padding"}) read_id(kind);
  for (const std::string_view kind : kEndKinds) read_id(kind);
  vocabulary.adds_bos = metadata.flag(kAddsBosKey, vocabulary.adds_bos);
  vocabulary.adds_eos = metadata.flag(kAddsEosKey, false);
  vocabulary.composes = metadata.flag(
      kComposesKey, metadata.flag(kStockComposesKey, composes_by_default(vocabulary)));
  read_rule_keys(metadata, vocabulary);
  vocabulary.suppressed_ids = ids_at(metadata, kSuppressedKey, vocabulary.tokens.size());
  if (metadata.has("tokenizer.chat_template")) {
    vocabulary.chat_templates["default"] = metadata.string("tokenizer.chat_template");
  }
  return vocabulary;
}

}  // namespace kconv
