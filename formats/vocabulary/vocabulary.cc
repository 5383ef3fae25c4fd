// Gathers a checkpoint's vocabulary from its token files, tokenizer_config.json and config.json.
#include "formats/vocabulary/vocabulary.h"

#include <unordered_map>

#include "formats/io/path.h"
#include "formats/limits.h"
#include "formats/vocabulary/token_files.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Returns the file that had the tokens.
const InputFile& read_token_files(const Checkpoint& checkpoint, const Json& settings,
                                  Vocabulary& vocabulary) {
  if (const InputFile* input = checkpoint.companion("tiktoken.model")) {
    read_tiktoken(*input, vocabulary);
    if (settings.is_null()) {
      fail_input("{}: is missing, and names the special tokens; download it",
                 join_path(checkpoint.folder(), kTokenizerSettingsName));
    }
    return *input;
  }
  const InputFile* pieces = checkpoint.companion("tokenizer.model");
  if (const InputFile* input = checkpoint.companion("tokenizer.json")) {
    read_tokenizer_json(*input, pieces, vocabulary);
    return *input;
  }
  const InputFile* input = pieces != nullptr ? pieces : checkpoint.companion("vocab.json");
  if (input == nullptr) {
    fail_input(
        "{}: holds no tokenizer.json, tokenizer.model, tiktoken.model or vocab.json; download the "
        "model's tokenizer",
        checkpoint.folder());
  }
  if (pieces != nullptr) {
    read_sentence_piece(*input, settings, vocabulary);
  } else {
    read_vocab_and_merges(checkpoint, *input, settings, vocabulary);
  }
  read_loose_tokens(checkpoint, settings, vocabulary);
  return *input;
}

// llama.cpp aborts on a repeated token.
void refuse_repeats(const Vocabulary& vocabulary, const std::string& origin) {
  std::unordered_map<std::string_view, uint32_t> ids;
  for (uint32_t id = 0; id < vocabulary.tokens.size(); ++id) {
    const auto [first, is_new] = ids.emplace(vocabulary.tokens[id], id);
    if (is_new) continue;
    fail_input("{}: tokens {} and {} are both \"{}\"; rename one of them", origin, first->second,
               id, first->first);
  }
}

// "normalized" means nothing without a normalizer. Only in tokenizer.json is the space prefix one.
void drop_idle_rules(Vocabulary& vocabulary, const InputFile& source) {
  const bool has_normalizer =
      vocabulary.composes ||
      (vocabulary.space_prefix == SpacePrefix::kEveryPart && source.name == "tokenizer.json");
  for (auto& [id, rules] : vocabulary.rules) rules.normalized &= has_normalizer;
  std::erase_if(vocabulary.rules, [](const auto& entry) { return entry.second == TokenRules{}; });
}

}  // namespace

Vocabulary read_vocabulary(const Checkpoint& checkpoint, uint64_t token_count,
                           const std::string& pre_tokenizer) {
  kTokenLimit.check(token_count, join_path(checkpoint.folder(), kConfigName));
  Vocabulary vocabulary{.pre_tokenizer = pre_tokenizer};
  vocabulary.types.assign(token_count, kUnusedToken);
  for (uint64_t id = 0; id < token_count; ++id) {
    vocabulary.tokens.push_back(fmt::format("[PAD{}]", id));
  }

  const Json settings = checkpoint.companion_json(kTokenizerSettingsName);
  const InputFile& source = read_token_files(checkpoint, settings, vocabulary);
  read_added_tokens_decoder(checkpoint, settings, vocabulary);
  refuse_repeats(vocabulary, source.path);
  drop_idle_rules(vocabulary, source);
  // Kimi's tokenizer names the end of a document as its EOS; its config names the end of a turn.
  choose_special_ids(checkpoint, settings, source.name == "tiktoken.model", vocabulary);
  vocabulary.adds_bos = settings["add_bos_token"].boolean().value_or(vocabulary.adds_bos);
  vocabulary.adds_eos = settings["add_eos_token"].boolean().value_or(vocabulary.adds_eos);
  vocabulary.chat_templates = read_chat_templates(checkpoint, settings);
  vocabulary.notes = differences_in_llama_cpp(vocabulary);
  return vocabulary;
}

}  // namespace kconv
