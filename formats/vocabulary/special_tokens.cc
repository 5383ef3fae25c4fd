// The tokens that a checkpoint's settings add to its token file, and the roles that they give some.
#include <algorithm>
#include <unordered_set>

#include "formats/io/path.h"
#include "formats/vocabulary/token_files.h"
#include "quant/error.h"

namespace kconv {
namespace {

// GGUF's name, and transformers'.
constexpr std::array<std::pair<const char*, const char*>, 5> kSpecialKinds{
    {{"bos", "bos"}, {"eos", "eos"}, {"eot", "eot"}, {"unknown", "unk"}, {"padding", "pad"}}};

// Older checkpoints name their special tokens in a file of their own.
class SpecialNames {
 public:
  SpecialNames(const Checkpoint& checkpoint, const Json& settings)
      : settings_(settings), older_(checkpoint.companion_json("special_tokens_map.json")) {}

  const Json& operator[](std::string_view key) const {
    return std::ranges::count(settings_.keys(), key) != 0 ? settings_[key] : older_[key];
  }

 private:
  const Json& settings_;
  Json older_;
};

// `token` is a spelling, or an object with one.
const std::string& spelling_of(const Json& token) {
  return token.is_object() ? token["content"].text() : token.text();
}

std::optional<uint32_t> find_named(const Vocabulary& vocabulary, const Json& token) {
  const auto found = std::ranges::find(vocabulary.tokens, spelling_of(token));
  if (found == vocabulary.tokens.end()) return std::nullopt;
  return static_cast<uint32_t>(found - vocabulary.tokens.begin());
}

// A model that wraps a language model may leave the ids to that one's config.
std::optional<uint32_t> find_numbered(const Vocabulary& vocabulary, const Json& config,
                                      std::string_view key) {
  for (const Json* value : {&config[key], &config["text_config"][key]}) {
    const auto id = token_id_of(value->items().empty() ? *value : value->items().front());
    if (id && *id < vocabulary.tokens.size()) return static_cast<uint32_t>(*id);
  }
  return std::nullopt;
}

}  // namespace

void read_loose_tokens(const Checkpoint& checkpoint, const Json& settings, Vocabulary& vocabulary) {
  const std::string path = join_path(checkpoint.folder(), "added_tokens.json");
  const Json added = checkpoint.companion_json("added_tokens.json");
  for (size_t i = 0; i < added.keys().size(); ++i) {
    const std::optional<uint64_t> id = token_id_of(added.items()[i]);
    // Some list <s> and its kind again, and this file cannot say that they are special.
    if (id && *id < vocabulary.types.size() && vocabulary.types[*id] != kUnusedToken) continue;
    set_added_token(vocabulary, path, id, added.keys()[i], Json());
  }

  const SpecialNames names(checkpoint, settings);
  std::unordered_set<std::string_view> special;
  const auto mark = [&](const Json& token) { special.insert(spelling_of(token)); };
  for (const auto& [gguf_name, name] : kSpecialKinds) mark(names[fmt::format("{}_token", name)]);
  for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
    for (const Json& token : names[key].items()) mark(token);
  }
  for (size_t id = 0; id < vocabulary.tokens.size(); ++id) {
    if (vocabulary.types[id] != kUnknownToken && special.contains(vocabulary.tokens[id])) {
      vocabulary.types[id] = kControlToken;
    }
  }
}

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

void choose_special_ids(const Checkpoint& checkpoint, const Json& settings, bool config_first,
                        Vocabulary& vocabulary) {
  const SpecialNames names(checkpoint, settings);
  for (const auto& [gguf_name, name] : kSpecialKinds) {
    const std::string key = fmt::format("{}_token", name);
    const std::optional<uint32_t> named = find_named(vocabulary, names[key]);
    const auto numbered = find_numbered(vocabulary, checkpoint.config(), key + "_id");
    if (numbered && (config_first || !named)) {
      vocabulary.special_ids[gguf_name] = *numbered;
    } else if (named) {
      vocabulary.special_ids[gguf_name] = *named;
    }
  }
}

}  // namespace kconv
