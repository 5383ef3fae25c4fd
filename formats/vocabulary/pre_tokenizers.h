// The ways of cutting text into words before byte-pair encoding, under llama.cpp's names.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace kconv {

enum class Merging : uint8_t {
  kListed,           // apply the list of merges
  kWholeThenListed,  // the same, unless the word is itself a token
  kByTokenRank,      // tiktoken's: join the pair that makes the token with the lowest id
  kByScore,          // SentencePiece's: the same, by the highest score
};

struct PreTokenizer {
  std::string_view name;
  // Applied in turn, each to the pieces that the one before left. Unused places are empty.
  std::array<std::string_view, 6> patterns;
  Merging merging = Merging::kListed;
  // These two hold where a GGUF does not say.
  bool adds_bos = false;
  bool composes = false;
  std::string_view alias;  // another of llama.cpp's names for it
  // How llama.cpp's version of it departs from the model's. It follows "llama.cpp, which".
  std::string_view difference;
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
inline constexpr std::string_view kQwen2Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*)"
    R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
inline constexpr std::string_view kTekkenPattern =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

// DeepSeek's files hold these characters themselves. They are escaped here because an editor that
// normalizes text would change some.
inline constexpr std::string_view kHanAndKanaPattern = "[\u4E00-\u9FA5\u3040-\u309F\u30A0-\u30FF]+";
inline constexpr std::string_view kDeepSeek3Pattern =
    R"re([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+)re"
    R"(| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
inline constexpr std::string_view kCasedLettersPattern =
    "\\s?[A-Za-z\u00B5\u00C0-\u00D6\u00D8-\u00F6\u00F8-\u01BA\u01BC-\u01BF\u01C4-\u0293"
    "\u0295-\u02AF\u0370-\u0373\u0376\u0377\u037B-\u037D\u037F\u0386\u0388-\u038A\u038C"
    "\u038E-\u03A1\u03A3-\u03F5\u03F7-\u0481\u048A-\u052F\u0531-\u0556\u10A0-\u10C5\u13A0-\u13F5"
    "\u13F8-\u13FD\u1C90-\u1CBA\u1CBD-\u1CBF\u1D00-\u1D2B\u1D6B-\u1D77\u1D79-\u1D9A\u1E00-\u1F15"
    "\u1F18-\u1F1D\u1F20-\u1F45\u1F48-\u1F4D\u1F50-\u1F57\u1F59\u1F5B\u1F5D\u1F5F-\u1F7D"
    "\u1F80-\u1FB4\u1FB6-\u1FBC\u1FBE\u1FC2-\u1FC4\u1FC6-\u1FCC\u1FD0-\u1FD3\u1FD6-\u1FDB"
    "\u1FE0-\u1FEC\u1FF2-\u1FF4\u1FF6-\u1FFC\u2102\u2107\u210A-\u2113\u2115\u2119-\u211D\u2124"
    "\u2126\u2128\u212A-\u212D\u212F-\u2134\u2139\u213C-\u213F\u2145-\u2149\u214E\u2183\u2184"
    "\u2C00-\u2C7B\u2C7E-\u2CE4\u2CEB-\u2CEE\u2CF2\u2CF3\uA640-\uA66D\uA680-\uA69B\uA722-\uA76F"
    "\uA771-\uA787\uA78B-\uA78E\uAB70-\uABBF\uFB00-\uFB06\uFB13-\uFB17\uFF21-\uFF3A\uFF41-\uFF5A"
    "\U00010400-\U0001044F\U000104B0-\U000104D3\U000104D8-\U000104FB\U00010C80-\U00010CB2"
    "\U00010CC0-\U00010CF2\U000118A0-\U000118DF\U0001E900-\U0001E943]+";
inline constexpr std::string_view kPunctuationPattern =
    "\\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002]+";
inline constexpr std::string_view kEastAsianPattern = "[\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]+";

inline constexpr std::array kPreTokenizers{
    PreTokenizer{"gpt-2", {kGpt2Pattern}},
    PreTokenizer{"smollm", {kDigitPattern, kGpt2Pattern}},
    PreTokenizer{.name = "llama-bpe",
                 .patterns = {kLlama3Pattern},
                 .merging = Merging::kWholeThenListed,
                 .adds_bos = true,
                 .alias = "llama3"},
    PreTokenizer{"smaug-bpe", {kLlama3Pattern}},
    PreTokenizer{.name = "qwen2",
                 .patterns = {kQwen2Pattern},
                 .composes = true,
                 .alias = "deepseek-r1-qwen"},
    PreTokenizer{.name = "tekken",
                 .patterns = {kTekkenPattern},
                 .merging = Merging::kWholeThenListed,
                 .adds_bos = true,
                 .difference = "knows upper and lower case only in ASCII, and does not count "
                               "combining marks as letters"},
    PreTokenizer{"deepseek-v3", {R"(\p{N}{1,3})", kHanAndKanaPattern, kDeepSeek3Pattern}},
    // llama.cpp keeps digits together in the last step, but the vocabulary never joins them.
    PreTokenizer{"deepseek-llm",
                 {R"([\r\n])", kCasedLettersPattern, kPunctuationPattern, R"(\s+$)",
                  kEastAsianPattern, kDigitPattern}},
    PreTokenizer{.name = "kimi-k2",
                 .patterns = {kKimiPattern},
                 .merging = Merging::kByTokenRank,
                 .difference = "does not split words where the case changes, and does not count "
                               "combining marks as letters"},
};

constexpr const PreTokenizer* find_pre_tokenizer(std::string_view name) {
  for (const PreTokenizer& row : kPreTokenizers) {
    if (row.name == name || (!name.empty() && row.alias == name)) return &row;
  }
  return nullptr;
}

}  // namespace kconv
