// What a vocabulary does that llama.cpp does not.
#include <algorithm>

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

}  // namespace

std::vector<std::string> differences_in_llama_cpp(const Vocabulary& vocabulary) {
  std::vector<std::string> notes;
  const auto note_if = [&](bool applies, std::string_view difference) {
    if (!applies) return;
    notes.push_back(fmt::format("some text gets other tokens in llama.cpp, which {}", difference));
  };
  if (const PreTokenizer* known = pre_tokenizer_of(vocabulary)) {
    note_if(!known->difference.empty(), known->difference);
  }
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
