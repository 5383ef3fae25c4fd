// A vocabulary as GGUF keys.
#include <algorithm>
#include <cctype>

#include "formats/vocabulary/pre_tokenizers.h"
#include "formats/vocabulary/vocabulary.h"
#include "quant/error.h"

namespace kconv {
namespace {

std::string id_key(std::string_view kind) {
  return fmt::format("tokenizer.ggml.{}_token_id", kind);
}

}  // namespace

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
  if (const std::string_view model = metadata.string("tokenizer.ggml.model"); model != "gpt2") {
    fail_input(
        "{}: has a \"{}\" vocabulary, and only byte-level BPE is supported; give token ids "
        "to \"krun logits\" instead",
        metadata.origin(), model);
  }
  const auto copy = [&](std::string_view key) {
    const std::vector<std::string_view> views = metadata.strings(key);
    return std::vector<std::string>(views.begin(), views.end());
  };
  Vocabulary vocabulary{.pre_tokenizer = std::string(metadata.string("tokenizer.ggml.pre")),
                        .tokens = copy("tokenizer.ggml.tokens"),
                        .types = metadata.i32s("tokenizer.ggml.token_type"),
                        .merges = copy("tokenizer.ggml.merges")};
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
