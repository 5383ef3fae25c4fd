// A byte-level BPE vocabulary in GGUF's terms, whichever file it came from.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "formats/checkpoint.h"
#include "formats/gguf_metadata.h"

namespace kconv {

// The values of tokenizer.ggml.token_type.
inline constexpr int32_t kNormalToken = 1;
inline constexpr int32_t kControlToken = 3;      // not printed
inline constexpr int32_t kUserDefinedToken = 4;  // printed, and always recognised in text
inline constexpr int32_t kUnusedToken = 5;

// In Kimi's vocabularies, this many special tokens follow the ranks.
inline constexpr size_t kReservedTokens = 256;

struct Vocabulary {
  std::string pre_tokenizer;
  // By id. Normal tokens are spelled by the byte map; the others are plain text.
  std::vector<std::string> tokens;
  std::vector<int32_t> types;
  std::vector<std::string> merges;  // "left right", best first
  // By GGUF's names: "bos", "eos", "eot", "unknown", "padding".
  std::map<std::string, uint32_t, std::less<>> special_ids;
  bool adds_bos = false;
  bool adds_eos = false;
  std::map<std::string, std::string> chat_templates;  // the main one is "default"
  // For a plan: where llama.cpp would tokenize differently from the model.
  std::vector<std::string> notes;
};

// Reads tokenizer.json or tiktoken.model, and pads to the embedding's `token_count` rows.
// `pre_tokenizer`, unless empty, is used instead of recognising the file's own.
Vocabulary read_vocabulary(const Checkpoint& checkpoint, uint64_t token_count,
                           const std::string& pre_tokenizer = "");

Vocabulary read_vocabulary(const GgufMetadata& metadata);
void write_vocabulary(const Vocabulary& vocabulary, GgufMetadata& metadata);
// ds4's form: plain bytes, and no merges. Another key goes between its two parts.
void write_ds4_special_ids(const Vocabulary& vocabulary, GgufMetadata& metadata);
void write_ds4_tokens(const Vocabulary& vocabulary, GgufMetadata& metadata);

}  // namespace kconv
