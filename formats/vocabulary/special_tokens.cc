// The tokens that a checkpoint's settings add to its token file, and the roles that they give some.
#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "formats/io/path.h"
#include "formats/vocabulary/end_tokens.h"
#include "formats/vocabulary/plain_text.h"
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

// `token` is a spelling, or an object with one.
const std::string& spelling_of(const Json& token) {
  return token.is_object() ? token["content"].text() : token.text();
}

// The items of a list, or the one value that stands in its place.
std::span<const Json> one_or_many(const Json& value) {
  if (value.is_array()) return value.items();
  return {&value, value.is_null() ? 0U : 1U};
}

// In the order in which transformers gives ids to those that have none.
std::vector<const Json*> special_tokens_in(const Json& settings) {
  std::vector<const Json*> tokens;
  const auto add = [&](const Json& token) {
    if (token.is_string() || token["content"].is_string()) tokens.push_back(&token);
  };
  for (const char* kind : {"bos", "eos", "unk", "sep", "pad", "cls", "mask"}) {
    add(settings[fmt::format("{}_token", kind)]);
  }
  for (const std::string& key : settings.keys()) {
    if (key.ends_with("_token") && !key.starts_with("add_")) add(settings[key]);
  }
  for (const char* key : {"extra_special_tokens", "additional_special_tokens"}) {
    for (const Json& token : settings[key].items()) add(token);
  }
  return tokens;
}

Json marked_special(const Json& token) {
  Json entry = token.is_object() ? token : Json(Json::Kind::kObject, "");
  entry.append("special", Json(Json::Kind::kBool, "true"));
  return entry;
}

// Adds tokens by their spelling, as the tokenizers library does.
class TokenAdder {
 public:
  explicit TokenAdder(Vocabulary& vocabulary) : vocabulary_(vocabulary) {
    for (uint32_t id = 0; id < vocabulary.tokens.size(); ++id) {
      if (vocabulary.types[id] == kUnusedToken) continue;
      ids_.emplace(vocabulary.tokens[id], id);
      next_id_ = id + 1;
    }
  }

  // A token keeps any id that it has. A new one takes `wanted` if that is free, or else the next.
  void add(const std::string& origin, const std::string& text, const Json& entry,
           std::optional<uint64_t> wanted = {}) {
    if (text.empty()) return;
    if (const std::optional<uint64_t> id = find(text)) {
      if (is_plain(*id)) set_added_token(vocabulary_, origin, id, text, entry);
      return;
    }
    const uint64_t id = wanted && !is_plain(*wanted) ? *wanted : next_id_;
    if (id < vocabulary_.types.size() && vocabulary_.types[id] != kUnusedToken) return;
    set_added_token(vocabulary_, origin, id, text, entry);
    ids_.emplace(text, id);
    next_id_ = std::max(next_id_, id + 1);
  }

 private:
  std::optional<uint64_t> find(const std::string& text) const {
    auto found = ids_.find(text);
    if (found == ids_.end()) found = ids_.find(replace_all(text, kSpaceMark, " "));
    return found == ids_.end() ? std::nullopt : std::optional(found->second);
  }

  // Whether a token has this id that no file has listed as added.
  bool is_plain(uint64_t id) const {
    return id < vocabulary_.types.size() && !vocabulary_.rules.contains(id) &&
           (vocabulary_.types[id] == kNormalToken || vocabulary_.types[id] == kUserDefinedToken);
  }

  Vocabulary& vocabulary_;
  std::unordered_map<std::string, uint64_t> ids_;
  uint64_t next_id_ = 0;
};

std::optional<uint32_t> find_named(const Vocabulary& vocabulary, const Json& token) {
  return find_token(vocabulary, token.is_object() ? token["content"] : token);
}

// Less any that the model has no row for, and so never predicts.
std::vector<uint32_t> listed_ids(const Vocabulary& vocabulary, const Json& value) {
  std::vector<uint32_t> ids;
  for (const Json& item : one_or_many(value)) {
    if (const std::optional<uint32_t> id = find_token(vocabulary, item)) ids.push_back(*id);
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
  const auto suppress = [&](const Json& ids) {
    for (const uint32_t id : listed_ids(vocabulary, ids)) vocabulary.suppressed_ids.insert(id);
  };
  suppress(generation["suppress_tokens"]);
  const std::set<uint32_t> ends = end_tokens(vocabulary);
  for (const Json& word : generation["bad_words_ids"].items()) {
    if (word.items().size() > 1) {
      fail_input(
          "{}: bad_words_ids has a word of several tokens, which is not supported; remove it",
          path);
    }
    // transformers never bans an end token so.
    const std::vector<uint32_t> ids = listed_ids(vocabulary, word);
    if (!ids.empty() && !ends.contains(ids.front())) suppress(word);
  }
}

}  // namespace

void read_added_tokens_decoder(const Checkpoint& checkpoint, const Json& settings,
                               Vocabulary& vocabulary) {
  const std::string path = join_path(checkpoint.folder(), kTokenizerSettingsName);
  const Json& added = settings["added_tokens_decoder"];
  for (size_t i = 0; i < added.keys().size(); ++i) {
    const Json& entry = added.items()[i];
    set_added_token(vocabulary, path, token_id_of(Json(Json::Kind::kNumber, added.keys()[i])),
                    entry["content"].text(), entry);
  }
}

void read_loose_tokens(const Checkpoint& checkpoint, const Json& settings, bool takes_older_file,
                       Vocabulary& vocabulary) {
  const std::vector<const Json*> special = special_tokens_in(settings);
  TokenAdder adder(vocabulary);
  const std::string path = join_path(checkpoint.folder(), "added_tokens.json");
  const Json added = takes_older_file ? checkpoint.companion_json("added_tokens.json") : Json();
  std::unordered_set<std::string_view> spellings;
  for (const Json* token : special) spellings.insert(spelling_of(*token));
  for (size_t i = 0; i < added.keys().size(); ++i) {
    const std::string& text = added.keys()[i];
    const std::optional<uint64_t> id = token_id_of(added.items()[i]);
    if (!id) fail_input("{}: added token \"{}\" has no id; download this file again", path, text);
    adder.add(path, text, spellings.contains(text) ? marked_special(Json()) : Json(), id);
  }
  for (const Json* token : special) {
    adder.add(join_path(checkpoint.folder(), kTokenizerSettingsName), spelling_of(*token),
              marked_special(*token));
  }
}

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
  const std::string path = join_path(checkpoint.folder(), kGenerationSettingsName);
  const Json generation = checkpoint.companion_json(kGenerationSettingsName);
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
