#include "formats/vocabulary/end_tokens.h"

#include <algorithm>
#include <map>
#include <vector>

#include "formats/vocabulary/plain_text.h"

namespace kconv {
namespace {

// Llama 3's, Qwen's and Kimi's.
constexpr std::string_view kWellKnownEnds =
    "<|end_of_text|> <|eot_id|> <|eom_id|> <|endoftext|> <|im_end|> [EOS] [EOT]";
constexpr std::string_view kOtherEnds =
    "</s> <eos> <EOT> _<EOT> <|eot|> <|end|> <|return|> <|call|> <|calls|> <|flush|> <turn|> "
    "<end_of_turn> <end_of_utterance> <|tool_response> <|ifm|im_end|> [e~[ "
    "<\uFF5Cend\u2581of\u2581sentence\uFF5C>";

// Where no key names a token of these kinds, llama.cpp looks for one by its spelling.
constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kInfillEnds{
    {{"fim_pad", "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]"},
     {"fim_rep", "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>"},
     {"fim_sep", "<|file_sep|> <|plamo:file_separator|>"}}};

// Finds markers by their spelling. An ordinary token that looks like one, as Qwen's "</s>" does, is
// part of some text.
class Markers {
 public:
  explicit Markers(const Vocabulary& vocabulary) {
    for (uint32_t id = 0; id < vocabulary.tokens.size(); ++id) {
      const std::string& text = vocabulary.tokens[id];
      if (vocabulary.types[id] != kNormalToken || text.starts_with("<|")) ids_.emplace(text, id);
    }
  }

  std::vector<uint32_t> find(std::string_view spellings) const {
    std::vector<uint32_t> found;
    while (!spellings.empty()) {
      const auto entry = ids_.find(take_word(spellings));
      if (entry != ids_.end()) found.push_back(entry->second);
    }
    return found;
  }

  bool has(std::string_view spellings) const { return !find(spellings).empty(); }

 private:
  std::map<std::string_view, uint32_t> ids_;
};

std::set<uint32_t> ends_by_spelling(const Vocabulary& vocabulary, const Markers& markers) {
  std::set<uint32_t> ids;
  const auto add = [&](std::string_view spellings) {
    for (const uint32_t id : markers.find(spellings)) ids.insert(id);
  };
  add(kWellKnownEnds);
  add(kOtherEnds);
  if (vocabulary.pre_tokenizer == "flint") add("<|user|> <|observation|>");
  for (const auto& [kind, spellings] : kInfillEnds) {
    if (!vocabulary.special_ids.contains(kind)) add(spellings);
  }
  // In OpenAI's Harmony format and its like, this one ends a message within the reply.
  if (markers.has("<|call|> <|calls|>") && markers.has("<|return|> <|flush|>")) {
    for (const uint32_t id : markers.find("<|end|>")) ids.erase(id);
  }
  return ids;
}

// A kind for filling in code is free only in a vocabulary that has no token for it.
bool is_free(std::string_view kind, const Vocabulary& vocabulary, const Markers& markers) {
  return !vocabulary.special_ids.contains(kind) &&
         std::ranges::none_of(kInfillEnds, [&](const auto& infill) {
           return infill.first == kind && markers.has(infill.second);
         });
}

std::set<uint32_t> ends_by_kind(const Vocabulary& vocabulary) {
  std::set<uint32_t> ids = vocabulary.unnamed_end_ids;
  for (const auto& [kind, id] : vocabulary.special_ids) {
    if (std::ranges::count(kEndKinds, kind) != 0) ids.insert(id);
  }
  return ids;
}

}  // namespace

std::set<uint32_t> end_tokens(const Vocabulary& vocabulary) {
  std::set<uint32_t> ids = ends_by_spelling(vocabulary, Markers(vocabulary));
  ids.merge(ends_by_kind(vocabulary));
  return ids;
}

void retype_end_markers(Vocabulary& vocabulary) {
  for (const uint32_t id : ends_by_spelling(vocabulary, Markers(vocabulary))) {
    if (vocabulary.types[id] == kNormalToken) vocabulary.types[id] = kControlToken;
  }
}

std::optional<uint32_t> ordinary_end_marker(const Vocabulary& vocabulary) {
  const std::set<uint32_t> named = ends_by_kind(vocabulary);
  for (uint32_t id = 0; id < vocabulary.tokens.size(); ++id) {
    const std::string& text = vocabulary.tokens[id];
    if (vocabulary.types[id] == kNormalToken && text.find_first_of("<[") != std::string::npos &&
        !named.contains(id) && (has_word(kWellKnownEnds, text) || has_word(kOtherEnds, text))) {
      return id;
    }
  }
  return std::nullopt;
}

bool is_well_known_end(const Vocabulary& vocabulary, uint32_t id) {
  return vocabulary.types[id] == kControlToken && has_word(kWellKnownEnds, vocabulary.tokens[id]);
}

void add_end_tokens(std::span<const uint32_t> ids, Vocabulary& vocabulary) {
  const Markers markers(vocabulary);
  const std::set<uint32_t> spelled = ends_by_spelling(vocabulary, markers);
  const auto name = [&](uint32_t id, std::span<const std::string_view> kinds) {
    if (ends_by_kind(vocabulary).contains(id)) return true;
    const auto kind = std::ranges::find_if(
        kinds, [&](std::string_view each) { return is_free(each, vocabulary, markers); });
    if (kind != kinds.end()) vocabulary.special_ids.emplace(*kind, id);
    return kind != kinds.end();
  };
  const std::span<const std::string_view> kinds = kEndKinds;

  // Without an EOS, llama.cpp would take token 11 for one.
  for (const uint32_t id : ids) name(id, kinds.first(1));
  for (const uint32_t id : spelled) name(id, kinds.first(1));
  for (const uint32_t id : ids) {
    if (!spelled.contains(id) && !name(id, kinds)) vocabulary.unnamed_end_ids.insert(id);
  }
  // Other engines know fewer spellings.
  for (const uint32_t id : ids) {
    if (!is_well_known_end(vocabulary, id)) name(id, kinds.first(3));
  }
}

}  // namespace kconv
