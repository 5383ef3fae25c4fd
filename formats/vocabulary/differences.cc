// What a vocabulary does that llama.cpp does not.
#include <algorithm>
#include <unordered_map>

#include "formats/vocabulary/byte_map.h"
#include "formats/vocabulary/end_tokens.h"
#include "formats/vocabulary/pre_tokenizers.h"
#include "formats/vocabulary/token_files.h"
#include "quant/error.h"

namespace kconv {
namespace {

bool has_marked_addition(const Vocabulary& vocabulary) {
  for (size_t id = 0; id < vocabulary.scores.size(); ++id) {
    if (vocabulary.types[id] == kUserDefinedToken &&
        vocabulary.tokens[id].find(kSpaceMark) != std::string::npos) {
      return true;
    }
  }
  return false;
}

std::vector<std::string_view> added_spellings(const Vocabulary& vocabulary) {
  std::vector<std::string_view> spellings;
  for (size_t id = 0; id < vocabulary.tokens.size(); ++id) {
    if (vocabulary.types[id] == kUserDefinedToken) spellings.push_back(vocabulary.tokens[id]);
  }
  return spellings;
}

// Whether one of them is how the byte map spells a word.
bool spell_a_word(std::span<const std::string_view> spellings) {
  return std::ranges::any_of(spellings, [](std::string_view spelling) {
    const std::optional<std::string> bytes = unspell_bytes(spelling);
    return bytes && *bytes != spelling && is_utf8(*bytes);
  });
}

// Whether one can end with the start of another that is no shorter. Runs of one character, such as
// spaces, come out alike from either end.
bool overlap(std::vector<std::string_view> spellings) {
  constexpr size_t kLongest = 64;
  std::erase_if(spellings, [](std::string_view text) {
    return text.empty() || text.size() > kLongest ||
           text.find_first_not_of(text[0]) == std::string_view::npos;
  });
  std::unordered_map<std::string_view, std::string_view> longest;  // by each of its starts
  std::ranges::sort(spellings, {}, &std::string_view::size);
  for (const std::string_view text : spellings) {
    for (size_t size = 1; size < text.size(); ++size) longest[text.substr(0, size)] = text;
  }
  for (const std::string_view text : spellings) {
    for (size_t start = 1; start < text.size(); ++start) {
      const auto other = longest.find(text.substr(start));
      if (other != longest.end() && other->second.size() >= text.size() &&
          !other->second.starts_with(text)) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace

std::vector<std::string> differences_in_llama_cpp(const Vocabulary& vocabulary) {
  std::vector<std::string> notes;
  const auto note_if = [&](bool applies, std::string_view difference) {
    if (!applies) return;
    notes.push_back(fmt::format("some text gets other tokens in llama.cpp, which {}", difference));
  };
  const std::vector<std::string_view> added = added_spellings(vocabulary);
  if (const PreTokenizer* known = pre_tokenizer_of(vocabulary)) {
    note_if(!known->difference.empty(), known->difference);
    note_if(known->merging == Merging::kWholeThenListed && spell_a_word(added),
            "takes an added token such as \u0120word for the word that it spells");
  }
  note_if(overlap(added), "takes the longer of two added tokens that overlap, and not the first");
  note_if(vocabulary.composes, "does not normalize it to NFC");
  note_if(vocabulary.space_prefix == SpacePrefix::kFirstBarePart,
          "adds a space after each special token, and before a text that starts with one");
  note_if(vocabulary.space_prefix == SpacePrefix::kEveryBarePart,
          "adds a space at the start and after each special token even where there is one");
  note_if(!vocabulary.whole_pieces.empty(), "adds a space after each user-defined piece");
  note_if(vocabulary.splits_at_spaces, "does not start a word at each space");
  note_if(has_marked_addition(vocabulary), "joins pieces into added tokens that have a \u2581");
  if (vocabulary.is_sentence_piece() && !vocabulary.merges.empty()) {
    notes.emplace_back(
        "llama.cpp ranks a merge by the token that it makes, and not by its two parts, so it may "
        "cut some words differently");
  }
  if (const std::optional<uint32_t> id = ordinary_end_marker(vocabulary)) {
    notes.push_back(fmt::format("llama.cpp ends a reply at {}, an ordinary token of this model",
                                vocabulary.tokens[*id]));
  }
  if (!vocabulary.special_ids.contains("eos")) {
    notes.emplace_back(
        "the model has no end token, so llama.cpp ends a reply at a token of its own choice; give "
        "it --ignore-eos");
  }
  for (const auto& [name, rule] : kTokenRules) {
    const auto has_rule = [member = rule](const auto& entry) { return entry.second.*member; };
    const auto first = std::ranges::find_if(vocabulary.rules, has_rule);
    // For NFC, the note above says it all.
    if (first == vocabulary.rules.end() ||
        (rule == &TokenRules::normalized && vocabulary.composes)) {
      continue;
    }
    note_if(true, fmt::format("ignores \"{}\" on added tokens such as {}", name,
                              vocabulary.tokens[first->first]));
  }
  return notes;
}

}  // namespace kconv
