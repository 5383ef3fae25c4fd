// The roles that a checkpoint's settings give to tokens.
#include <algorithm>

#include "formats/io/path.h"
#include "formats/vocabulary/end_tokens.h"
#include "formats/vocabulary/token_files.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::string_view kGenerationSettingsName = "generation_config.json";

// GGUF's name, and transformers'.
constexpr std::array<std::pair<const char*, const char*>, 6> kSpecialKinds{{{"bos", "bos"},
                                                                            {"eos", "eos"},
                                                                            {"eot", "eot"},
                                                                            {"eom", "eom"},
                                                                            {"unknown", "unk"},
                                                                            {"padding", "pad"}}};

// The items of a list, or the one value that stands in its place.
std::span<const Json> one_or_many(const Json& value) {
  if (value.is_array()) return value.items();
  return {&value, value.is_null() ? 0U : 1U};
}

std::optional<uint32_t> find_named(const Vocabulary& vocabulary, const Json& token) {
  return find_token(vocabulary, token.is_object() ? token["content"] : token);
}

// Less any that the model has no row for, and so never predicts.
std::vector<uint32_t> listed_ids(const Vocabulary& vocabulary, const Json& value) {
  std::vector<uint32_t> ids;
  for (const Json& item : one_or_many(value)) {
    const Json number(Json::Kind::kNumber, item.text());  // "2" is an id, and not the digit
    const auto id = find_token(vocabulary, number.number() ? number : item);
    if (id) ids.push_back(*id);
  }
  return ids;
}

// A model that wraps a language model may leave the ids to that one's config.
std::vector<uint32_t> configured_ids(const Vocabulary& vocabulary, const Json& config,
                                     std::string_view key) {
  const std::vector<uint32_t> ids = listed_ids(vocabulary, config[key]);
  return ids.empty() ? listed_ids(vocabulary, config["text_config"][key]) : ids;
}

void read_suppressed_ids(const Json& generation, const std::string& path, Vocabulary& vocabulary) {
  for (const char* key : {"begin_suppress_tokens", "sequence_bias"}) {
    if (generation[key].items().empty()) continue;
    fail_input("{}: sets {}, which is not supported; remove it", path, key);
  }
  const auto suppress = [&](const Json& ids) {
    for (const uint32_t id : listed_ids(vocabulary, ids)) vocabulary.suppressed_ids.insert(id);
  };
  suppress(generation["suppress_tokens"]);
  const std::vector<uint32_t> ends = configured_ids(vocabulary, generation, "eos_token_id");
  for (const Json& word : generation["bad_words_ids"].items()) {
    if (word.items().size() > 1) {
      fail_input(
          "{}: bad_words_ids has a word of several tokens, which is not supported; remove it",
          path);
    }
    // transformers never bans an id of eos_token_id so.
    const std::vector<uint32_t> ids = listed_ids(vocabulary, word);
    if (!ids.empty() && std::ranges::count(ends, ids.front()) == 0) suppress(word);
  }
}

}  // namespace

void choose_special_ids(const Checkpoint& checkpoint, const Json& settings, bool config_first,
                        Vocabulary& vocabulary) {
  for (const auto& [gguf_name, name] : kSpecialKinds) {
    const std::string key = fmt::format("{}_token", name);
    const std::optional<uint32_t> named = find_named(vocabulary, settings[key]);
    const auto numbered = configured_ids(vocabulary, checkpoint.config(), key + "_id");
    if (!numbered.empty() && (config_first || !named)) {
      vocabulary.special_ids[gguf_name] = numbered.front();
    } else if (named) {
      vocabulary.special_ids[gguf_name] = *named;
    }
  }
}

void read_generation_settings(const Checkpoint& checkpoint, const Json& settings,
                              Vocabulary& vocabulary) {
  // Older checkpoints have these settings in their config.
  const Json own = checkpoint.companion_json(kGenerationSettingsName);
  const Json& generation = own.is_null() ? checkpoint.config() : own;
  const std::string path =
      join_path(checkpoint.folder(), own.is_null() ? kConfigName : kGenerationSettingsName);
  std::vector<uint32_t> ends = listed_ids(vocabulary, generation["eos_token_id"]);
  if (ends.empty()) ends = configured_ids(vocabulary, checkpoint.config(), "eos_token_id");
  if (const auto named = find_named(vocabulary, settings["eos_token"])) ends.push_back(*named);
  for (const Json& text : one_or_many(generation["stop_strings"])) {
    const std::optional<uint32_t> id = find_named(vocabulary, text);
    if (!id || vocabulary.types[*id] == kNormalToken) {
      fail_input(
          "{}: stop_strings has \"{}\", and a model can only name added tokens as its ends; remove "
          "it, and give it as \"stop\" in each request",
          path, text.text());
    }
    ends.push_back(*id);
  }
  add_end_tokens(ends, vocabulary);
  read_suppressed_ids(generation, path, vocabulary);
}

}  // namespace kconv
