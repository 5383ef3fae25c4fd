// Finds llama.cpp's name for the steps of a byte-level tokenizer.json. It goes by their definition,
// not by a hash of sample output, so fine-tunes with new tokens match too.
#include <algorithm>

#include "formats/vocabulary/byte_map.h"
#include "formats/vocabulary/plain_text.h"
#include "formats/vocabulary/pre_tokenizers.h"
#include "formats/vocabulary/token_files.h"
#include "formats/vocabulary/tokenizer_json.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::array<std::pair<std::string_view, std::string_view>, 13> kEqualSpellings{
    {{"\r", R"(\r)"},
     {"\n", R"(\n)"},
     {R"(\p{N}{1}|)", R"(\p{N}|)"},
     {R"(\u200C)", "\u200C"},
     {R"(\u200D)", "\u200D"},
     {"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])", "(?i:'s|'t|'re|'ve|'m|'ll|'d)"},
     // As tiktoken spells GPT-2's and cl100k.
     {"'(?:[sdmt]|ll|ve|re)|", "'s|'t|'re|'ve|'m|'ll|'d|"},
     {R"('(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*)"
      R"(|\s*[\r\n]|\s+(?!\S)|\s+)",
      kLlama3Pattern},
     // BLOOM's and Viking's, with a class within a class, which PCRE2 lacks.
     {" ?[^(\\s|[.,!?\u2026\u3002\uFF0C\u3001\u0964\u06D4\u060C])]+", kBloomPattern},
     // Youtu's and Kimi's, which the table has in PCRE2's dialect.
     {R"(\p{Hangul})", R"(\p{sc:Hangul})"},
     {R"([\p{Han}]+)", R"(\p{sc:Han}+)"},
     {R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]])",
      R"((?:(?!\p{sc:Han})[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]))"},
     {R"([\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]])",
      R"((?:(?!\p{sc:Han})[\p{Ll}\p{Lm}\p{Lo}\p{M}]))"}}};

[[noreturn]] void refuse_steps(const std::string& origin, std::string_view cause) {
  fail_input(
      "{}: {}; to split text in one of llama.cpp's ways instead, give its name with \"kconv "
      "quantize --pre-tokenizer\"",
      origin, cause);
}

// Of the patterns in the table, those that take letters, digits, white space and all the rest.
bool matches_every_character(std::string_view pattern) {
  return pattern.find(R"([^\s\p{L})") != std::string_view::npos && pattern.ends_with(R"(|\s+)");
}

// The pattern whose matches, and the text between them, are the step's words.
std::optional<std::string> pattern_of(const Json& step) {
  const std::string& type = step["type"].text();
  if (type == "Digits") {
    return std::string(step["individual_digits"].boolean() == true ? kDigitPattern
                                                                   : kNumberPattern);
  }
  const std::string& behavior = step["behavior"].text();
  if (type == "Punctuation" && behavior == "Contiguous") return std::string(kPunctuationRunPattern);
  std::string pattern = step["pattern"]["Regex"].text();
  if (type != "Split" || pattern.empty()) return std::nullopt;
  for (const auto& [written, usual] : kEqualSpellings) {
    pattern = replace_all(pattern, written, usual);
  }
  const bool keeps_matches = behavior == "Removed" && step["invert"].boolean() == true;
  if (behavior == "Isolated" || (keeps_matches && matches_every_character(pattern))) return pattern;
  return std::nullopt;
}

std::vector<std::string> patterns_of(std::vector<const Json*> steps, const std::string& origin) {
  const Json& last = *steps.back();
  steps.pop_back();
  if (last["type"].text() != "ByteLevel") {
    refuse_steps(origin, fmt::format("has a {} step after ByteLevel", last["type"].text()));
  }
  if (last["add_prefix_space"].boolean() == true) {
    refuse_steps(origin, "sets add_prefix_space, which llama.cpp lacks");
  }
  std::vector<std::string> patterns;
  for (const Json* step : steps) {
    const std::optional<std::string> pattern = pattern_of(*step);
    if (!pattern) {
      refuse_steps(origin,
                   fmt::format("has a {} step that llama.cpp lacks", (*step)["type"].text()));
    }
    patterns.push_back(*pattern);
  }
  if (last["use_regex"].boolean() != false) patterns.emplace_back(kGpt2Pattern);
  return patterns;
}

// Some releases of Mistral's have Llama 3's pattern by mistake, and this setting corrects it.
bool takes_tekken_pattern(const Json& settings, const Json& config, const Json& model) {
  return settings["fix_mistral_regex"].boolean() == true && model["vocab"].keys().size() > 100000 &&
         has_word("mistral mistral3 ministral", config["model_type"].text()) &&
         config["transformers_version"].text() < "5";
}

// llama.cpp drops a byte that has no token.
void refuse_unknown_bytes(const Json& model, const std::string& origin,
                          const Vocabulary& vocabulary) {
  if (!model["unk_token"].is_string()) return;
  // The other bytes are in no UTF-8.
  constexpr ptrdiff_t kUsedBytes = 243;
  const auto is_used_byte = [](const std::string& token) {
    const std::string bytes = unspell_bytes(token).value_or("");
    return bytes.size() == 1 && bytes != "\xC0" && bytes != "\xC1" && bytes < "\xF5";
  };
  if (std::ranges::count_if(vocabulary.tokens, is_used_byte) < kUsedBytes) {
    refuse_steps(origin,
                 "has an unk_token for the bytes that it lacks, which llama.cpp would drop");
  }
}

}  // namespace

std::string_view recognise_pre_tokenizer(const Json& tokenizer, const Json& settings,
                                         const Json& config, const std::string& origin,
                                         const Vocabulary& vocabulary) {
  for (const Json* step : steps_of(tokenizer["normalizer"], "normalizers")) {
    const std::string& type = (*step)["type"].text();
    if (type == "NFC") continue;
    refuse_steps(origin, fmt::format("has a {} normalizer, which llama.cpp lacks", type));
  }
  // transformers gives this type its own class, whichever is named.
  const bool is_qwen2 = config["model_type"].text() == "qwen2";
  if (settings["add_prefix_space"].boolean() == true &&
      (is_qwen2 ||
       has_word("GPT2Tokenizer GPTNeoXTokenizer CodeGenTokenizer CohereTokenizer Qwen2Tokenizer "
                "Qwen3_5Tokenizer RobertaTokenizer",
                tokenizer_class(settings, config)))) {
    refuse_steps(origin, fmt::format("gets add_prefix_space from {}, and llama.cpp lacks that",
                                     kTokenizerSettingsName));
  }
  const Json& model = tokenizer["model"];
  refuse_unknown_bytes(model, origin, vocabulary);

  std::vector<const Json*> steps = steps_of(tokenizer["pre_tokenizer"], "pretokenizers");
  // After ByteLevel, a step sees the spelling of each byte.
  const Json& last = *steps.back();
  const bool parts_digit_bytes =
      last["type"].text() == "Digits" && last["individual_digits"].boolean() == true;
  if (parts_digit_bytes) steps.pop_back();
  std::vector<std::string> patterns = patterns_of(steps, origin);
  patterns.resize(std::max(patterns.size(), PreTokenizer{}.patterns.size()));
  if (takes_tekken_pattern(settings, config, model)) patterns.front() = kTekkenPattern;
  const bool whole_first = model["ignore_merges"].boolean() == true;
  const PreTokenizer* nearest = nullptr;
  for (const PreTokenizer& row : kPreTokenizers) {
    if (!std::ranges::equal(patterns, row.patterns) || parts_digit_bytes != row.parts_digit_bytes) {
      continue;
    }
    if (whole_first == (row.merging != Merging::kListed)) return row.name;
    if (nearest == nullptr) nearest = &row;
  }
  if (nearest == nullptr) refuse_steps(origin, "splits text by a pattern that kconv does not know");
  if (!merges_make_every_token(vocabulary)) {
    refuse_steps(origin, fmt::format("has ignore_merges {}, unlike llama.cpp's {}", whole_first,
                                     nearest->name));
  }
  return nearest->name;
}

}  // namespace kconv
