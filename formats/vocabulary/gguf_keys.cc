// A vocabulary as GGUF keys.
#include <algorithm>
#include <cctype>

#include "formats/vocabulary/byte_map.h"
#include "formats/vocabulary/pre_tokenizers.h"
#include "formats/vocabulary/vocabulary.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::string_view kDs4Model = "kimi-k3-tiktoken";

std::string id_key(std::string_view kind) {
  return fmt::format("tokenizer.ggml.{}_token_id", kind);
}

std::vector<std::string> strings_at(const GgufMetadata& metadata, std::string_view key) {
  const std::vector<std::string_view> views = metadata.strings(key);
  return {views.begin(), views.end()};
}

Vocabulary read_ds4_tokens(const GgufMetadata& metadata) {
  Vocabulary vocabulary{.pre_tokenizer = "kimi-k2",
                        .tokens = strings_at(metadata, "tokenizer.ggml.tokens")};
  vocabulary.types.assign(vocabulary.tokens.size(), kControlToken);
  for (size_t id = 0; id + kReservedTokens < vocabulary.tokens.size(); ++id) {
    vocabulary.tokens[id] = spell_bytes(vocabulary.tokens[id]);
    vocabulary.types[id] = kNormalToken;
  }
  return vocabulary;
}

Vocabulary read_tokens(const GgufMetadata& metadata) {
  const std::string_view model = metadata.string("tokenizer.ggml.model");
  if (model == kDs4Model) return read_ds4_tokens(metadata);
  if (model != "gpt2") {
    fail_input(
        "{}: has a \"{}\" vocabulary, and only byte-level BPE is supported; give token ids "
        "to \"krun logits\" instead",
        metadata.origin(), model);
  }
  return {.pre_tokenizer = std::string(metadata.string("tokenizer.ggml.pre")),
          .tokens = strings_at(metadata, "tokenizer.ggml.tokens"),
          .types = metadata.i32s("tokenizer.ggml.token_type"),
          .merges = strings_at(metadata, "tokenizer.ggml.merges")};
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
  metadata.set_strings("tokenizer.ggml.tokens", tokens);
}

void write_vocabulary(const Vocabulary& vocabulary, GgufMetadata& metadata) {
  metadata.set_string("tokenizer.ggml.model", "gpt2");
  metadata.set_string("tokenizer.ggml.pre", vocabulary.pre_tokenizer);
  metadata.set_strings("tokenizer.ggml.tokens", vocabulary.tokens);
  metadata.set_i32s("tokenizer.ggml.token_type", vocabulary.types);
  metadata.set_strings("tokenizer.ggml.merges", vocabulary.merges);
  for (const auto& [kind, id] : vocabulary.special_ids) metadata.set_u32(id_key(kind), id);
  metadata.set_bool("tokenizer.ggml.add_bos_token", vocabulary.adds_bos);
  metadata.set_bool("tokenizer.ggml.add_eos_token", vocabulary.adds_eos);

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

Vocabulary read_vocabulary(const GgufMetadata& metadata) {
  Vocabulary vocabulary = read_tokens(metadata);
  if (vocabulary.types.size() != vocabulary.tokens.size()) {
    fail_input("{}: has {} tokens but {} token types; convert the model again", metadata.origin(),
               vocabulary.tokens.size(), vocabulary.types.size());
  }
  for (const char* kind : {"bos", "eos", "eot", "unknown", "padding"}) {
    const uint64_t id = metadata.count(id_key(kind), UINT64_MAX);
    if (id < vocabulary.tokens.size()) vocabulary.special_ids[kind] = static_cast<uint32_t>(id);
  }
  const PreTokenizer* known = find_pre_tokenizer(vocabulary.pre_tokenizer);
  vocabulary.adds_bos =
      metadata.flag("tokenizer.ggml.add_bos_token", known != nullptr && known->adds_bos);
  vocabulary.adds_eos = metadata.flag("tokenizer.ggml.add_eos_token", false);
  if (metadata.has("tokenizer.chat_template")) {
    vocabulary.chat_templates["default"] = metadata.string("tokenizer.chat_template");
  }
  return vocabulary;
}

}  // namespace kconv
