// Gathers a checkpoint's vocabulary from its token files, tokenizer_config.json and config.json.
#include "formats/vocabulary/vocabulary.h"

#include <algorithm>
#include <unordered_map>

#include "formats/io/path.h"
#include "formats/limits.h"
#include "formats/vocabulary/plain_text.h"
#include "formats/vocabulary/token_files.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Llama 3's tokenizer.model is in tiktoken's format, whose first token is "!" or a NUL.
bool holds_ranks(const InputFile& input) {
  return input.name == "tiktoken.model" || file_starts_with(*input.file, "IQ== 0") ||
         file_starts_with(*input.file, "AA== 0");
}

const InputFile& choose_token_file(const Checkpoint& checkpoint, const Json& settings,
                                   bool has_pre_tokenizer) {
  const InputFile* ranks = checkpoint.companion("tiktoken.model");
  // transformers 5 saves a tokenizer as tokenizer.json alone, and leaves the older file lying
  // there.
  const bool is_superseded =
      checkpoint.companion("tokenizer.json") != nullptr &&
      (!lists_added_tokens(settings) || tokenizer_class(settings, checkpoint.config()).empty());
  if (ranks != nullptr && is_kimis(checkpoint, settings) && !is_superseded) return *ranks;
  for (const char* name : {"tokenizer.json", "tokenizer.model", "vocab.json"}) {
    const InputFile* input = checkpoint.companion(name);
    if (input == nullptr) continue;
    if (!holds_ranks(*input)) return *input;
    ranks = input;
    break;
  }
  if (const InputFile* tekken = checkpoint.companion("tekken.json"); tekken && ranks == nullptr) {
    fail_input(
        "{}: is Mistral's own format, which is not supported; add the model's tokenizer.json, "
        "which transformers saves",
        tekken->path);
  }
  if (ranks == nullptr) {
    fail_input(
        "{}: holds no tokenizer.json, tokenizer.model, tiktoken.model or vocab.json; download the "
        "model's tokenizer",
        checkpoint.folder());
  }
  if (!has_pre_tokenizer) {
    fail_input(
        "{}: is in tiktoken's format, which does not say how text is split, and the "
        "tokenizer_class \"{}\" is not Kimi's; download "
        "the model's tokenizer.json, or give llama.cpp's name with \"kconv quantize "
        "--pre-tokenizer\"",
        ranks->path, settings["tokenizer_class"].text());
  }
  return *ranks;
}

// Copies of transformers' own classes are common, and keep their names.
void refuse_own_code(const Checkpoint& checkpoint, const Json& settings) {
  const Json& code = settings["auto_map"];
  for (const Json& place : (code.is_object() ? code["AutoTokenizer"] : code).items()) {
    std::string_view name = std::string_view(place.text()).substr(place.text().rfind('.') + 1);
    if (name.ends_with("Fast")) name.remove_suffix(4);
    if (name.empty() || name == "TikTokenTokenizer" || !default_tokens_of(name).empty()) continue;
    fail_input(
        "{}: \"auto_map\" names the tokenizer's own code, {}, which kconv does not run; if the "
        "tokenizer's files alone give the same tokens, delete \"auto_map\"",
        join_path(checkpoint.folder(), kTokenizerSettingsName), place.text());
  }
}

// Only tokenizer.json has a post-processor.
std::optional<Framing> read_token_file(const Checkpoint& checkpoint, const InputFile& input,
                                       const Json& settings, Vocabulary& vocabulary) {
  if (input.name == "tokenizer.json") {
    return read_tokenizer_json(checkpoint, input, settings, vocabulary);
  }
  if (input.name == "tokenizer.model" && !holds_ranks(input)) {
    read_sentence_piece(input, settings, vocabulary);
  } else if (input.name == "vocab.json") {
    read_vocab_and_merges(checkpoint, input, settings, vocabulary);
  } else {
    read_tiktoken(input, settings, vocabulary);
    if (checkpoint.companion(kTokenizerSettingsName) == nullptr) {
      fail_input("{}: is missing, and names the special tokens; download it",
                 join_path(checkpoint.folder(), kTokenizerSettingsName));
    }
  }
  return std::nullopt;
}

// A GGUF can only add its BOS and its EOS, so the tokens that are added take those roles.
// define_template_tokens() keeps the named ones for the chat template.
void take_framing(const Framing& framing, Vocabulary& vocabulary) {
  if (framing.first) vocabulary.special_ids["bos"] = *framing.first;
  if (framing.last) vocabulary.special_ids["eos"] = *framing.last;
  vocabulary.adds_bos = framing.first.has_value();
  vocabulary.adds_eos = framing.last.has_value();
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
  SpacePrefix& prefix = vocabulary.space_prefix;
  const bool has_normalizer =
      vocabulary.composes || prefix == SpacePrefix::kDoubled ||
      (prefix == SpacePrefix::kEveryPart && source.name == "tokenizer.json");
  bool has_normalized = false;
  for (auto& [id, rules] : vocabulary.rules) {
    const bool has_space = with_spaces(vocabulary.tokens[id]).find(' ') != std::string::npos;
    rules.normalized &= has_normalizer || (vocabulary.normalizes_spaces && has_space);
    has_normalized |= rules.normalized;
  }
  std::erase_if(vocabulary.rules, [](const auto& entry) { return entry.second == TokenRules{}; });
  if (prefix == SpacePrefix::kDoubled && !has_normalized) prefix = SpacePrefix::kEveryPart;
  if (prefix == SpacePrefix::kNone) vocabulary.whole_pieces.clear();
}

}  // namespace

// tiktoken.model leaves its pattern to the class that loads it, and kconv knows Kimi's.
bool is_kimis(const Checkpoint& checkpoint, const Json& settings) {
  return settings["tokenizer_class"].is_null() ||
         settings["tokenizer_class"].text() == "TikTokenTokenizer" ||
         checkpoint.config()["model_type"].text().starts_with("kimi");
}

Vocabulary read_vocabulary(const Checkpoint& checkpoint, uint64_t token_count,
                           const std::string& pre_tokenizer) {
  kTokenLimit.check(token_count, join_path(checkpoint.folder(), kConfigName));
  Vocabulary vocabulary{.pre_tokenizer = pre_tokenizer};
  vocabulary.types.assign(token_count, kUnusedToken);
  for (uint64_t id = 0; id < token_count; ++id) {
    vocabulary.tokens.push_back(fmt::format("[PAD{}]", id));
  }

  const Json settings = read_tokenizer_settings(checkpoint);
  const InputFile& source = choose_token_file(checkpoint, settings, !pre_tokenizer.empty());
  const bool is_kimi = source.name == "tiktoken.model" && is_kimis(checkpoint, settings);
  if (!holds_ranks(source)) refuse_own_code(checkpoint, settings);
  const std::optional<Framing> framing = read_token_file(checkpoint, source, settings, vocabulary);
  read_added_tokens_decoder(checkpoint, settings, framing.has_value(), vocabulary);
  if (!is_kimi) read_loose_tokens(checkpoint, settings, framing.has_value(), vocabulary);
  if (holds_ranks(source)) name_reserved_tokens(vocabulary);
  refuse_repeats(vocabulary, source.path);
  drop_idle_rules(vocabulary, source);
  vocabulary.chat_templates = read_chat_templates(checkpoint, settings);

  // Kimi's tokenizer names the end of a document as its EOS; its config names the end of a turn.
  choose_special_ids(checkpoint, settings, is_kimi, vocabulary);
  const std::optional<bool> wants_bos = settings["add_bos_token"].boolean();
  if (framing) {
    take_framing(*framing, vocabulary);
    // DeepSeek's releases count on Llama's class, which in transformers 4 follows the setting.
    vocabulary.adds_bos |=
        wants_bos == true && tokenizer_class(settings, checkpoint.config()) == "LlamaTokenizer";
  } else {
    vocabulary.adds_bos = wants_bos.value_or(vocabulary.adds_bos);
    vocabulary.adds_eos = settings["add_eos_token"].boolean() == true;
  }
  vocabulary.adds_bos &= vocabulary.special_ids.contains("bos");
  vocabulary.adds_eos &= vocabulary.special_ids.contains("eos");
  read_generation_settings(checkpoint, settings, vocabulary);
  vocabulary.notes = differences_in_llama_cpp(vocabulary);
  return vocabulary;
}

}  // namespace kconv
