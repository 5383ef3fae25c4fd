// The ways of cutting text into words before byte-pair encoding, under llama.cpp's names.
#pragma once

#include <array>
#include <string_view>

namespace kconv {

enum class Merging : uint8_t {
  kListed,           // apply the list of merges
  kWholeThenListed,  // the same, unless the word is itself a token
  kByTokenRank,      // tiktoken's: join the pair that makes the token with the lowest id
};

struct PreTokenizer {
  std::string_view name;
  // Applied in turn, each to the pieces that the one before left. Unused places are empty.
  std::array<std::string_view, 2> patterns;
  Merging merging = Merging::kListed;
  bool adds_bos = false;  // when a GGUF does not say
};

inline constexpr std::string_view kDigitPattern = R"(\p{N})";
inline constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
inline constexpr std::string_view kLlama3Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*)"
    R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
// In PCRE2's dialect, which has no class intersection, and whose \p{Han} also takes punctuation.
inline constexpr std::string_view kKimiPattern =
    R"(\p{sc:Han}+)"
    R"(|[^\r\n\p{L}\p{N}]?(?:(?!\p{sc:Han})[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])*)"
    R"((?:(?!\p{sc:Han})[\p{Ll}\p{Lm}\p{Lo}\p{M}])+(?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|[^\r\n\p{L}\p{N}]?(?:(?!\p{sc:Han})[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])+)"
    R"((?:(?!\p{sc:Han})[\p{Ll}\p{Lm}\p{Lo}\p{M}])*(?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

inline constexpr std::array kPreTokenizers{
    PreTokenizer{"gpt-2", {kGpt2Pattern}},
    PreTokenizer{"smollm", {kDigitPattern, kGpt2Pattern}},
    PreTokenizer{"llama-bpe", {kLlama3Pattern}, Merging::kWholeThenListed, true},
    PreTokenizer{"smaug-bpe", {kLlama3Pattern}},
    PreTokenizer{"kimi-k2", {kKimiPattern}, Merging::kByTokenRank},
};

constexpr const PreTokenizer* find_pre_tokenizer(std::string_view name) {
  for (const PreTokenizer& row : kPreTokenizers) {
    if (row.name == name) return &row;
  }
  return nullptr;
}

}  // namespace kconv
