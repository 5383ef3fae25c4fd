// A byte-level BPE or SentencePiece vocabulary in GGUF's terms, whichever file it came from.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "formats/checkpoint.h"
#include "formats/gguf_metadata.h"

namespace kconv {

// The values of tokenizer.ggml.token_type.
inline constexpr int32_t kUndefinedToken = 0;  // no text is cut into it
inline constexpr int32_t kNormalToken = 1;
inline constexpr int32_t kUnknownToken = 2;
inline constexpr int32_t kControlToken = 3;      // not printed
inline constexpr int32_t kUserDefinedToken = 4;  // printed, and always recognised in text
inline constexpr int32_t kUnusedToken = 5;
inline constexpr int32_t kByteToken = 6;  // <0x0A>, for characters that have no token

// In Kimi's vocabularies, this many special tokens follow the ranks.
inline constexpr size_t kReservedTokens = 256;

// SentencePiece spells a space so.
inline constexpr std::string_view kSpaceMark = "\u2581";
// The score of a token that was added to a SentencePiece vocabulary, as llama.cpp's converter
// gives.
inline constexpr float kAddedScore = -1000;

// Which parts of a text get a space in front. Added tokens divide a text into parts.
enum class SpacePrefix : uint8_t {
  kNone,
  kEveryPart,  // as in SentencePiece and llama.cpp
  // The tokenizers library's Metaspace, which adds none to a part that starts with one.
  kEveryBarePart,
  kFirstBarePart,
  // kEveryBarePart, after a normalizer that doubles a space at the start. It equals kEveryPart
  // except at normalized tokens.
  kDoubled,
};

// How an added token is found in text, in the terms of the tokenizers library.
struct TokenRules {
  bool lstrip = false;       // it takes in the white space before it
  bool rstrip = false;       // or after it
  bool single_word = false;  // not next to a letter, digit or underscore
  bool normalized = false;   // it and the text are compared after both are normalized

  bool operator==(const TokenRules&) const = default;
};
inline constexpr std::array<std::pair<std::string_view, bool TokenRules::*>, 4> kTokenRules{
    {{"lstrip", &TokenRules::lstrip},
     {"rstrip", &TokenRules::rstrip},
     {"single_word", &TokenRules::single_word},
     {"normalized", &TokenRules::normalized}}};

struct Vocabulary {
  std::string pre_tokenizer;  // "default" for SentencePiece
  // By id. Normal tokens are spelled by the byte map, or in SentencePiece with kSpaceMark. The
  // others are plain text.
  std::vector<std::string> tokens;
  std::vector<int32_t> types;
  // "left right", best first. In SentencePiece, any that there are count instead of the scores.
  std::vector<std::string> merges;
  std::vector<float> scores;             // by id, and only in SentencePiece
  std::map<uint32_t, TokenRules> rules;  // of the added tokens that have any
  // User-defined pieces of SentencePiece. Unlike added tokens, they do not start a new part.
  std::set<uint32_t> whole_pieces;
  bool composes = false;  // text is put in Unicode's form NFC first
  SpacePrefix space_prefix = SpacePrefix::kNone;
  bool splits_at_spaces = false;   // in SentencePiece: each space starts a word
  bool normalizes_spaces = false;  // in a checkpoint: a normalizer puts kSpaceMark for each
  // By GGUF's names: "bos", "eos", "unknown", "padding", and the others of kEndKinds.
  std::map<std::string, uint32_t, std::less<>> special_ids;
  // End tokens for which no kind was left. A GGUF cannot hold them.
  std::set<uint32_t> unnamed_end_ids;
  std::set<uint32_t> suppressed_ids;  // never generated
  bool adds_bos = false;
  bool adds_eos = false;
  std::map<std::string, std::string> chat_templates;  // the main one is "default"
  // For a plan: where llama.cpp would tokenize differently from the model.
  std::vector<std::string> notes;

  bool is_sentence_piece() const { return !scores.empty(); }
};

// Reads whichever token files the checkpoint has, and pads to the embedding's `token_count` rows.
// `pre_tokenizer`, unless empty, is used instead of recognising the file's own.
Vocabulary read_vocabulary(const Checkpoint& checkpoint, uint64_t token_count,
                           const std::string& pre_tokenizer = "");
// Starts a template with a "set" for each token that it uses, such as bos_token, and that an engine
// would give another value than transformers does.
void define_template_tokens(const Checkpoint& checkpoint, Vocabulary& vocabulary);

Vocabulary read_vocabulary(const GgufMetadata& metadata);
void write_vocabulary(const Vocabulary& vocabulary, GgufMetadata& metadata);
// ds4's form: plain bytes, and no merges. Another key goes between its two parts.
void write_ds4_special_ids(const Vocabulary& vocabulary, GgufMetadata& metadata);
void write_ds4_tokens(const Vocabulary& vocabulary, GgufMetadata& metadata);

}  // namespace kconv
