// tokenizer.json, as the tokenizers library writes it.
#include <algorithm>
#include <unordered_map>

#include "formats/limits.h"
#include "formats/vocabulary/plain_text.h"
#include "formats/vocabulary/pre_tokenizers.h"
#include "formats/vocabulary/sentence_piece.h"
#include "formats/vocabulary/token_files.h"
#include "quant/error.h"

namespace kconv {
namespace {

// The steps of a component, which may be absent, single, or a "Sequence" listed under `list_key`.
std::vector<const Json*> steps_of(const Json& component, std::string_view list_key) {
  if (component.is_null()) return {};
  if (component["type"].text() != "Sequence") return {&component};
  std::vector<const Json*> steps;
  for (const Json& item : component[list_key].items()) {
    const std::vector<const Json*> inner = steps_of(item, list_key);
    steps.insert(steps.end(), inner.begin(), inner.end());
  }
  return steps;
}

bool has_step(const std::vector<const Json*>& steps, std::string_view type) {
  return std::ranges::any_of(steps,
                             [&](const Json* step) { return (*step)["type"].text() == type; });
}

// Goes by the definition, not by a hash of sample output, so fine-tunes with new tokens match too.
const PreTokenizer* recognise(const Json& tokenizer) {
  std::vector<std::string> patterns;
  for (const Json* step : steps_of(tokenizer["pre_tokenizer"], "pretokenizers")) {
    const auto flag = [&](std::string_view key) { return (*step)[key].boolean(); };
    const std::string& type = (*step)["type"].text();
    if (type == "ByteLevel" && flag("add_prefix_space") != true) {
      if (flag("use_regex") != false) patterns.emplace_back(kGpt2Pattern);
    } else if (type == "Digits" && flag("individual_digits") == true) {
      patterns.emplace_back(kDigitPattern);
    } else if (type == "Split" && (*step)["behavior"].text() == "Isolated" &&
               flag("invert") != true) {
      const std::string& pattern = (*step)["pattern"]["Regex"].text();
      patterns.push_back(replace_all(replace_all(pattern, "\r", "\\r"), "\n", "\\n"));
    } else {
      return nullptr;
    }
  }
  const bool whole_first = tokenizer["model"]["ignore_merges"].boolean() == true;
  const Merging merging = whole_first ? Merging::kWholeThenListed : Merging::kListed;
  patterns.resize(std::max(patterns.size(), PreTokenizer{}.patterns.size()));
  for (const PreTokenizer& row : kPreTokenizers) {
    if (row.merging == merging &&
        std::equal(patterns.begin(), patterns.end(), row.patterns.begin(), row.patterns.end())) {
      return &row;
    }
  }
  return nullptr;
}

void read_byte_level_steps(const Json& tokenizer, const std::string& origin,
                           Vocabulary& vocabulary) {
  const std::vector<const Json*> normalizers = steps_of(tokenizer["normalizer"], "normalizers");
  vocabulary.composes = has_step(normalizers, "NFC");
  if (!vocabulary.pre_tokenizer.empty()) return;
  for (const Json* step : normalizers) {
    if ((*step)["type"].text() == "NFC") continue;
    fail_input(
        "{}: has a {} normalizer, which llama.cpp lacks; to do without it, give llama.cpp's name "
        "for the pre-tokenizer with \"kconv quantize --pre-tokenizer\"",
        origin, (*step)["type"].text());
  }
  const PreTokenizer* known = recognise(tokenizer);
  if (known == nullptr) {
    fail_input(
        "{}: splits text in a way that kconv does not know; give llama.cpp's name for it "
        "with \"kconv quantize --pre-tokenizer\"",
        origin);
  }
  vocabulary.pre_tokenizer = known->name;
}

[[noreturn]] void refuse_kind(const std::string& origin, std::string_view what) {
  fail_input(
      "{}: {}, and only byte-level BPE and SentencePiece BPE are supported; use \"kconv dequant\", "
      "or give token ids to \"krun logits\"",
      origin, what);
}

// Spaces are marked either by normalizers or, in later files, by a pre-tokenizer.
void read_piece_steps(const Json& tokenizer, const std::string& origin, Vocabulary& vocabulary) {
  bool marks_spaces = false;
  for (const Json* step : steps_of(tokenizer["normalizer"], "normalizers")) {
    const std::string& type = (*step)["type"].text();
    if (type == "Prepend" && (*step)["prepend"].text() == kSpaceMark) {
      vocabulary.space_prefix = SpacePrefix::kEveryPart;
    } else if (type == "Replace" && (*step)["pattern"]["String"].text() == " " &&
               (*step)["content"].text() == kSpaceMark) {
      marks_spaces = true;
    } else {
      refuse_kind(origin, fmt::format("has byte fallback with a {} normalizer", type));
    }
  }
  for (const Json* step : steps_of(tokenizer["pre_tokenizer"], "pretokenizers")) {
    const std::string& type = (*step)["type"].text();
    if (type != "Metaspace" || (*step)["replacement"].text() != kSpaceMark) {
      refuse_kind(origin, fmt::format("has byte fallback with a {} pre-tokenizer", type));
    }
    marks_spaces = true;
    vocabulary.splits_at_spaces = (*step)["split"].boolean().value_or(true);
    const std::string& scheme = (*step)["prepend_scheme"].text();
    if (vocabulary.space_prefix == SpacePrefix::kNone && scheme != "never" &&
        (*step)["add_prefix_space"].boolean() != false) {
      vocabulary.space_prefix =
          scheme == "first" ? SpacePrefix::kFirstBarePart : SpacePrefix::kEveryBarePart;
    }
  }
  if (!marks_spaces) refuse_kind(origin, "has byte fallback without a mark for spaces");
}

void read_listed_tokens(const Json& model, const std::string& origin, Vocabulary& vocabulary) {
  set_normal_tokens(vocabulary, origin, model["vocab"]);
  for (const Json& merge : model["merges"].items()) {
    const std::span<const Json> pair = merge.items();
    const auto side = [&](size_t i) { return replace_all(pair[i].text(), " ", "\u0120"); };
    vocabulary.merges.push_back(pair.size() == 2 ? side(0) + ' ' + side(1) : merge.text());
  }
}

// llama.cpp has no list of merges for these, so a token scores by the first merge that makes it.
void derive_pieces(const std::string& origin, Vocabulary& vocabulary) {
  std::unordered_map<std::string_view, size_t> ids;
  for (size_t id = 0; id < vocabulary.tokens.size(); ++id) {
    if (vocabulary.types[id] != kNormalToken) continue;
    ids.emplace(vocabulary.tokens[id], id);
    vocabulary.scores[id] = -static_cast<float>(vocabulary.merges.size() + 1);
  }
  for (size_t rank = vocabulary.merges.size(); rank > 0; --rank) {
    const auto made = ids.find(replace_all(vocabulary.merges[rank - 1], " ", ""));
    if (made != ids.end()) vocabulary.scores[made->second] = -static_cast<float>(rank);
  }
  for (int byte = 0; byte < 256; ++byte) {
    const std::string spelling = fmt::format("<0x{:02X}>", byte);
    if (const auto found = ids.find(spelling); found != ids.end()) {
      vocabulary.types[found->second] = kByteToken;
    } else if (byte >= 0x80 && byte < 0xC0) {  // a character that is a token needs no bytes
      refuse_kind(origin, fmt::format("has byte fallback without the token {}", spelling));
    }
  }
}

// A fine-tune that changes the tokens often leaves the old tokenizer.model lying there.
bool has_same_pieces(const Json& ids, const SentencePieceModel& model) {
  if (!model.obstacle.empty() || ids.keys().size() != model.pieces.size()) return false;
  for (size_t i = 0; i < ids.keys().size(); ++i) {
    const uint64_t id = token_id_of(ids.items()[i]).value_or(UINT64_MAX);
    if (id >= model.pieces.size()) return false;
    const SentencePieceModel::Piece& piece = model.pieces[id];
    if (piece.type == kNormalToken && piece.text != ids.keys()[i]) return false;
  }
  return true;
}

void read_pieces(const Json& model, const std::string& origin, const InputFile* pieces,
                 Vocabulary& vocabulary) {
  if (pieces != nullptr) {
    const SentencePieceModel original = parse_sentence_piece(*pieces);
    if (has_same_pieces(model["vocab"], original)) {
      set_pieces(vocabulary, pieces->path, original);
      return;
    }
  }
  read_listed_tokens(model, origin, vocabulary);
  derive_pieces(origin, vocabulary);
}

void read_post_processor(const Json& tokenizer, Vocabulary& vocabulary) {
  for (const Json* step : steps_of(tokenizer["post_processor"], "processors")) {
    const std::span<const Json> single = (*step)["single"].items();
    if (single.size() < 2) continue;
    vocabulary.adds_bos = !single.front()["SpecialToken"].is_null();
    vocabulary.adds_eos = !single.back()["SpecialToken"].is_null();
  }
}

}  // namespace

void read_tokenizer_json(const InputFile& input, const InputFile* pieces, Vocabulary& vocabulary) {
  const Json tokenizer = read_json(kJsonFileLimit, input);
  const Json& model = tokenizer["model"];
  if (const std::string& type = model["type"].text(); !type.empty() && type != "BPE") {
    refuse_kind(input.path, fmt::format("is a {} tokenizer", type));
  }
  if (!model["vocab"].is_object() || !model["merges"].is_array()) {
    refuse_kind(input.path, "has no tokens with merges");
  }
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model[affix].text().empty()) refuse_kind(input.path, fmt::format("sets {}", affix));
  }

  if (has_step(steps_of(tokenizer["pre_tokenizer"], "pretokenizers"), "ByteLevel")) {
    read_byte_level_steps(tokenizer, input.path, vocabulary);
    read_listed_tokens(model, input.path, vocabulary);
  } else if (model["byte_fallback"].boolean() == true) {
    start_sentence_piece(vocabulary, input.path);
    read_piece_steps(tokenizer, input.path, vocabulary);
    read_pieces(model, input.path, pieces, vocabulary);
  } else {
    refuse_kind(input.path, "has neither a ByteLevel step nor byte fallback");
  }
  check_merges(vocabulary, input.path);
  for (const Json& added : tokenizer["added_tokens"].items()) {
    set_added_token(vocabulary, input.path, token_id_of(added["id"]), added["content"].text(),
                    added);
  }
  read_post_processor(tokenizer, vocabulary);
}

}  // namespace kconv
