// The ways of cutting text into words before byte-pair encoding, under llama.cpp's names.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "formats/vocabulary/plain_text.h"
#include "formats/vocabulary/split_patterns.h"
#include "formats/vocabulary/vocabulary.h"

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
  // Then each of kDigitBytes is a word of its own, even within a character.
  bool parts_digit_bytes = false;
  // These two hold where a GGUF does not say.
  bool adds_bos = false;
  bool composes = false;
  std::string_view aliases;  // llama.cpp's other names for it, with a space between
  // How llama.cpp's version of it departs from the model's. It follows "llama.cpp, which".
  std::string_view difference;
};

inline constexpr std::string_view kAsciiCaseDifference = "knows upper and lower case only in ASCII";

// Of rows with the same patterns and merging, a checkpoint gets the first.
inline constexpr std::array kPreTokenizers{
    PreTokenizer{.name = "gpt-2",
                 .patterns = {kGpt2Pattern},
                 .aliases = "a.x-4.0 exaone4 gigachat granite-docling jais jina-de jina-es "
                            "jina-v1-en jina-v2-code jina-v2-de jina-v2-es mellum modern-bert mpt "
                            "olmo phi-2 roberta-bpe trillion"},
    PreTokenizer{.name = "smollm",
                 .patterns = {kDigitPattern, kGpt2Pattern},
                 .aliases = "codeshell command-r exaone mellum2 minerva-7b refact starcoder"},
    PreTokenizer{.name = "llama-bpe",
                 .patterns = {kLlama3Pattern},
                 .merging = Merging::kWholeThenListed,
                 .adds_bos = true,
                 .aliases = "falcon-h1 jina-v5-nano lfm2 llama-v3 llama3 midm-2.0"},
    PreTokenizer{.name = "glm4",
                 .patterns = {kLlama3Pattern},
                 .merging = Merging::kWholeThenListed,
                 .aliases = "glm5"},
    PreTokenizer{.name = "smaug-bpe", .patterns = {kLlama3Pattern}, .aliases = "chatglm-bpe dbrx"},
    PreTokenizer{.name = "qwen2",
                 .patterns = {kQwen2Pattern},
                 .composes = true,
                 .aliases = "deepseek-r1-qwen"},
    PreTokenizer{.name = "stablelm2",
                 .patterns = {kQwen2Pattern},
                 .aliases = "domyn-edge f2llmv2 grok-2 hunyuan kormo megrez solar-open"},
    PreTokenizer{"qwen35", {kQwen35Pattern}},
    PreTokenizer{.name = "tekken",
                 .patterns = {kTekkenPattern},
                 .merging = Merging::kWholeThenListed,
                 .adds_bos = true,
                 .aliases = "pixtral",
                 .difference = kAsciiCaseDifference},
    PreTokenizer{.name = "tekken-num3",
                 .patterns = {kTekkenThousandsPattern},
                 .merging = Merging::kWholeThenListed,
                 .adds_bos = true,
                 .difference = kAsciiCaseDifference},
    PreTokenizer{.name = "gpt-4o",
                 .patterns = {kO200kPattern},
                 .aliases = "kanana2 llama4 minimax-m2 talkie",
                 .difference = kAsciiCaseDifference},
    PreTokenizer{.name = "inkling2",
                 .patterns = {kO200kPattern},
                 .merging = Merging::kWholeThenListed,
                 .aliases = "granite-embed-multi-97m",
                 .difference = kAsciiCaseDifference},
    PreTokenizer{.name = "deepseek-v3",
                 .patterns = {kThreeDigitsPattern, kHanAndKanaPattern, kDeepSeek3Pattern},
                 .aliases = "hunyuan-dense hy_v4 joyai-llm"},
    // llama.cpp keeps digits together in the last step, but the vocabulary never joins them.
    PreTokenizer{"deepseek-llm",
                 {R"([\r\n])", kCasedLettersPattern, kPunctuationPattern, R"(\s+$)",
                  kEastAsianPattern, kDigitPattern}},
    PreTokenizer{"deepseek-coder",
                 {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", kEastAsianPattern, kDigitPattern}},
    PreTokenizer{.name = "kimi-k2",
                 .patterns = {kKimiPattern},
                 .merging = Merging::kByTokenRank,
                 .difference = "does not split words where the case changes, and does not count "
                               "combining marks as letters"},
    PreTokenizer{"afmoe", {kAfmoeDigitsPattern, kAfmoeScriptsPattern, kDeepSeek3Pattern}},
    PreTokenizer{
        .name = "bailingmoe", .patterns = {kBailingPattern}, .aliases = "bailingmoe2 llada-moe"},
    PreTokenizer{.name = "bloom", .patterns = {kBloomPattern}, .aliases = "gpt3-finnish poro-chat"},
    PreTokenizer{.name = "chameleon",
                 .patterns = {"<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", R"([\t\n]|    |  )",
                              kDigitPattern, R"([\p{P}!-/:-@\[-`{-~])", kGpt2Pattern},
                 .adds_bos = true},
    PreTokenizer{"default",
                 {R"([\p{P}$+<=>^~|]+)", kGpt2Pattern, kNumberPattern, kThreeAsciiDigitsPattern}},
    PreTokenizer{"exaone-moe", {kExaoneMoePattern}},
    PreTokenizer{"falcon", {R"([\p{P}$+<=>^~|`]+)", kGpt2Pattern, kThreeAsciiDigitsPattern}},
    PreTokenizer{.name = "falcon3",
                 .patterns = {kPunctuationRunPattern, kGpt2Pattern},
                 .parts_digit_bytes = true,
                 .adds_bos = true,
                 .difference = "splits text as for Llama 3"},
    PreTokenizer{.name = "flint",
                 .patterns = {kThreeDigitsPattern, kHanAndKanaPattern, kFlintPattern},
                 .difference = "does not split words where the case changes"},
    PreTokenizer{"jais-2", {kJais2Pattern}},
    PreTokenizer{"k2-horizon", {kK2HorizonPattern}},
    PreTokenizer{"laguna", {R"([^\n]+|[\n]+)", kQwen2Pattern}},
    PreTokenizer{"minicpm5", {kThreeDigitsPattern, kMiniCpm5Pattern}, Merging::kWholeThenListed},
    PreTokenizer{"seed-coder", {kSeedCoderPattern}},
    PreTokenizer{"spark2_5",
                 {kThreeDigitsPattern, kHanAndKanaPattern, kSparkPattern, kDigitPattern}},
    PreTokenizer{"superbpe", {kNumberPattern, R"(\p{N}+?(?=(?:[0-9]{3})+(?![0-9])))"}},
    PreTokenizer{.name = "tiny_aya",
                 .patterns = {R"(\d{1,3}(?=(?:\d{3})*\b))", kO200kPattern},
                 .aliases = "cohere2moe",
                 .difference = "does not split words where the case changes, nor a number from the "
                               "spaces before it"},
    PreTokenizer{"ufakzeka", {kUfakzekaPattern}},
    PreTokenizer{"viking", {kBloomPattern, kDigitPattern}},
    PreTokenizer{.name = "youtu",
                 .patterns = {kYoutuScriptsPattern, kYoutuPattern},
                 .merging = Merging::kWholeThenListed,
                 .difference = "does not split words where the case changes, nor around the "
                               "rarer Hangul letters"},
    PreTokenizer{"zonos3", {kZonosPattern}},
};

inline const PreTokenizer* find_pre_tokenizer(std::string_view name) {
  for (const PreTokenizer& row : kPreTokenizers) {
    if (row.name == name || has_word(row.aliases, name)) return &row;
  }
  return nullptr;
}

// SentencePiece has none, whatever its key says.
inline const PreTokenizer* pre_tokenizer_of(const Vocabulary& vocabulary) {
  return vocabulary.is_sentence_piece() ? nullptr : find_pre_tokenizer(vocabulary.pre_tokenizer);
}

}  // namespace kconv
