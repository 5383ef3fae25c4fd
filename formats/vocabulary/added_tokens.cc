// The tokens that a checkpoint adds to those of its token file.
#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "formats/io/path.h"
#include "formats/vocabulary/byte_map.h"
#include "formats/vocabulary/plain_text.h"
#include "formats/vocabulary/token_files.h"
#include "quant/error.h"

namespace kconv {
namespace {

struct ListedToken {
  ListedToken(const std::string& origin, const Json& number, std::string spelling, Json rules)
      : text(std::move(spelling)), entry(std::move(rules)) {
    const std::optional<uint64_t> listed = token_id_of(number);
    if (!listed) {
      fail_input("{}: added token \"{}\" has no id; download this file again", origin, text);
    }
    id = *listed;
  }

  uint64_t id;
  std::string text;
  Json entry;  // with "special" and the token's rules, or null
};

bool looks_like_control(std::string_view text) {
  const auto between = [&](std::string_view start, std::string_view end) {
    return text.starts_with(start) && text.ends_with(end);
  };
  return between("<|", "|>") || between("<\uFF5C", "\uFF5C>") || between("<unused", ">") ||
         text == "<pad>" || text == "<mask>";
}

// Whether it is the byte map's spelling of some text, as \u0120the is. One letter, such as \u00E9,
// is more likely meant as itself.
bool spells_other_text(const std::string& spelling) {
  const std::string bytes = unspell_bytes(spelling).value_or(spelling);
  return bytes != spelling && (bytes.size() > 1 || is_utf8(bytes));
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
  // Only transformers 5 writes the newer list, and it then ignores the older.
  const Json& newer = settings["extra_special_tokens"];
  for (const char* key :
       {"model_specific_special_tokens", "extra_special_tokens",
        newer.is_array() && !newer.items().empty() ? "" : "additional_special_tokens"}) {
    for (const Json& token : settings[key].items()) add(token);
  }
  return tokens;
}

Json marked_special(const Json& token) {
  Json entry = token.is_object() ? token : Json(Json::Kind::kObject, "");
  entry.append("special", Json(Json::Kind::kBool, "true"));
  return entry;
}

class TokenAdder {
 public:
  TokenAdder(Vocabulary& vocabulary, std::string origin)
      : vocabulary_(vocabulary), origin_(std::move(origin)) {
    for (uint32_t id = 0; id < vocabulary.tokens.size(); ++id) {
      // SentencePiece has unused pieces of its own, which are no padding.
      if (!is_taken(id) && vocabulary.tokens[id].starts_with("[PAD")) continue;
      ids_.emplace(vocabulary.tokens[id], id);
      next_id_ = id + 1;
    }
  }

  // Numbers them as the tokenizers library does, whatever ids they are listed with. If another
  // token has such an id, which of the two gets it depends on transformers' version and class.
  void add_in_order(std::vector<ListedToken> tokens) {
    std::ranges::stable_sort(tokens, {}, &ListedToken::id);
    for (const ListedToken& token : tokens) {
      const uint64_t id = find(token.text).value_or(std::min(token.id, next_id_));
      if (is_taken(id) && vocabulary_.tokens[id] != token.text &&
          vocabulary_.tokens[id] != with_spaces(token.text)) {
        fail_input(
            "{}: gives \"{}\" the id {}, which in tokenizer.json is \"{}\"; spell it as the model "
            "was trained, wherever the two files list it",
            origin_, token.text, id, vocabulary_.tokens[id]);
      }
      put(id, token.text, token.entry);
    }
  }

  // Leaves alone what a file has listed as added. A new token takes `wanted` unless a token of the
  // token file has it, or else the next id.
  void add_loose(const std::string& text, const Json& entry, std::optional<uint64_t> wanted = {}) {
    if (text.empty()) return;
    if (const std::optional<uint64_t> id = find(text) ? find(text) : find(with_spaces(text))) {
      if (is_plain(*id)) put(*id, text, entry);
      return;
    }
    const uint64_t id = wanted && !is_plain(*wanted) ? *wanted : next_id_;
    if (!is_taken(id)) put(id, text, entry);
  }

  void put(uint64_t id, const std::string& text, const Json& entry) {
    ids_.emplace(text, id);
    next_id_ = std::max(next_id_, id + 1);
    // Tokenizers often define a few tokens more than the embedding has. The model cannot use them.
    if (id >= vocabulary_.tokens.size()) return;
    const bool is_special = entry["special"].boolean() == true;
    const bool is_control = is_special || looks_like_control(text);
    TokenRules rules{.normalized = !is_special};
    for (const auto& [name, rule] : kTokenRules) {
      rules.*rule = entry[name].boolean().value_or(rules.*rule);
    }
    std::string spelling = text;
    if (vocabulary_.is_sentence_piece()) {
      // A mark in a new token matches a space only if a normalizer has marked the text by then.
      const bool meets_marks = is_taken(id) || (rules.normalized && vocabulary_.normalizes_spaces);
      if (!is_control && meets_marks) spelling = with_spaces(text);
      if (vocabulary_.tokens[id] != text) {
        vocabulary_.scores[id] = kAddedScore;
      } else if (vocabulary_.types[id] == kByteToken || spelling != text) {
        return;  // text reaches these through the pieces that they already are
      }
    } else if (!is_control && is_plain(id) && vocabulary_.tokens[id] == text &&
               spells_other_text(text)) {
      return;  // likewise, and an added token would print its spelling
    }
    set_token(vocabulary_, origin_, id, spelling, is_control ? kControlToken : kUserDefinedToken);
    vocabulary_.whole_pieces.erase(static_cast<uint32_t>(id));
    vocabulary_.rules[static_cast<uint32_t>(id)] = rules;
  }

  uint64_t next_id() const { return next_id_; }

 private:
  std::optional<uint64_t> find(const std::string& text) const {
    const auto found = ids_.find(text);
    return found == ids_.end() ? std::nullopt : std::optional(found->second);
  }

  bool is_taken(uint64_t id) const {
    return id < vocabulary_.types.size() && vocabulary_.types[id] != kUnusedToken;
  }

  // Whether a token has this id that no file has listed as added.
  bool is_plain(uint64_t id) const {
    return id < vocabulary_.types.size() && !vocabulary_.rules.contains(id) &&
           (vocabulary_.types[id] == kNormalToken || vocabulary_.types[id] == kUserDefinedToken);
  }

  Vocabulary& vocabulary_;
  std::string origin_;
  std::unordered_map<std::string, uint64_t> ids_;
  uint64_t next_id_ = 0;
};

}  // namespace

void read_added_tokens(const Json& list, const std::string& origin, Vocabulary& vocabulary) {
  std::vector<ListedToken> tokens;
  for (const Json& entry : list.items()) {
    tokens.emplace_back(origin, entry["id"], entry["content"].text(), entry);
  }
  TokenAdder(vocabulary, origin).add_in_order(std::move(tokens));
}

void read_added_tokens_decoder(const Checkpoint& checkpoint, const Json& settings,
                               bool has_tokenizer_json, Vocabulary& vocabulary) {
  const std::string path = join_path(checkpoint.folder(), kTokenizerSettingsName);
  const Json& added = settings["added_tokens_decoder"];
  std::vector<ListedToken> tokens;
  for (size_t i = 0; i < added.keys().size(); ++i) {
    const Json& entry = added.items()[i];
    const Json id(Json::Kind::kNumber, added.keys()[i]);
    tokens.emplace_back(path, id, entry["content"].text(), entry);
  }
  TokenAdder adder(vocabulary, path);
  if (has_tokenizer_json) return adder.add_in_order(std::move(tokens));
  for (const ListedToken& token : tokens) adder.put(token.id, token.text, token.entry);
}

void read_loose_tokens(const Checkpoint& checkpoint, const Json& settings, bool has_tokenizer_json,
                       Vocabulary& vocabulary) {
  // Beside a list of added tokens, special_tokens_map.json adds none.
  const bool is_listed = lists_added_tokens(settings);
  const Json naming = is_listed ? checkpoint.companion_json(kTokenizerSettingsName) : settings;
  const std::vector<const Json*> special = special_tokens_in(naming);
  std::unordered_set<std::string_view> spellings;
  for (const Json* token : special) spellings.insert(spelling_of(*token));

  const std::string path = join_path(checkpoint.folder(), "added_tokens.json");
  const Json added =
      is_listed && has_tokenizer_json ? Json() : checkpoint.companion_json("added_tokens.json");
  std::vector<ListedToken> tokens;
  for (size_t i = 0; i < added.keys().size(); ++i) {
    const std::string& text = added.keys()[i];
    const Json entry = spellings.contains(text) ? marked_special(Json()) : Json();
    tokens.emplace_back(path, added.items()[i], text, entry);
  }
  std::ranges::stable_sort(tokens, {}, &ListedToken::id);

  TokenAdder adder(vocabulary, checkpoint.folder());
  for (const ListedToken& token : tokens) {
    const uint64_t wanted = has_tokenizer_json ? std::min(token.id, adder.next_id()) : token.id;
    adder.add_loose(token.text, token.entry, wanted);
  }
  for (const Json* token : special) adder.add_loose(spelling_of(*token), marked_special(*token));
  for (const auto& [key, text] :
       default_tokens_of(tokenizer_class(settings, checkpoint.config()))) {
    if (std::ranges::count(settings.keys(), key) == 0 &&
        std::ranges::count(vocabulary.tokens, text) != 0) {
      adder.add_loose(text, marked_special(Json()));
    }
  }
}

}  // namespace kconv
