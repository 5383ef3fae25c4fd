// tokenizer.json, as the tokenizers library writes it.
#include "formats/vocabulary/tokenizer_json.h"

#include <algorithm>
#include <cctype>
#include <set>
#include <unordered_map>
#include <utility>

#include "formats/limits.h"
#include "formats/vocabulary/plain_text.h"
#include "formats/vocabulary/sentence_piece.h"
#include "formats/vocabulary/token_files.h"
#include "quant/error.h"

namespace kconv {
namespace {

bool has_step(const std::vector<const Json*>& steps, std::string_view type) {
  return std::ranges::any_of(steps,
                             [&](const Json* step) { return (*step)["type"].text() == type; });
}

[[noreturn]] void refuse_kind(const std::string& origin, std::string_view what) {
  fail_input(
      "{}: {}, and only byte-level BPE and SentencePiece BPE are supported; use \"kconv dequant\", "
      "or give token ids to \"krun logits\"",
      origin, what);
}

// transformers lists SentencePiece's user-defined pieces as the alternatives of a pattern. False
// for any other step.
bool read_whole_pieces(const Json& step, Vocabulary& vocabulary) {
  const std::string& pattern = step["pattern"]["Regex"].text();
  if (step["type"].text() != "Split" || step["behavior"].text() != "Isolated") return false;
  std::set<std::string> pieces;
  std::string piece;
  for (size_t at = 0; at < pattern.size(); ++at) {
    if (pattern[at] == '|') {
      pieces.insert(with_spaces(std::exchange(piece, {})));
      continue;
    }
    if (std::string_view("$()*+.?[^{").find(pattern[at]) != std::string_view::npos) return false;
    if (pattern[at] == '\\') {
      ++at;
      if (std::isalnum(static_cast<uint8_t>(pattern[at])) != 0) return false;
    }
    piece += pattern[at];
  }
  pieces.insert(with_spaces(piece));
  for (uint32_t id = 0; id < vocabulary.tokens.size(); ++id) {
    if (pieces.erase(with_spaces(vocabulary.tokens[id])) != 0) {
      set_whole_piece(vocabulary, id);
    }
  }
  return pieces.empty();
}

// Spaces are marked either by normalizers or, in later files, by a pre-tokenizer.
void read_piece_steps(const Json& tokenizer, const std::string& origin, Vocabulary& vocabulary) {
  bool marks_spaces = false;
  bool doubles_space = false;
  for (const Json* step : steps_of(tokenizer["normalizer"], "normalizers")) {
    const std::string& type = (*step)["type"].text();
    const Json& pattern = (*step)["pattern"];
    const std::string& content = (*step)["content"].text();
    if (type == "Prepend" && (*step)["prepend"].text() == kSpaceMark) {
      vocabulary.space_prefix = SpacePrefix::kEveryPart;
    } else if (type == "Replace" && pattern["String"].text() == " " && content == kSpaceMark) {
      marks_spaces = true;
    } else if (marks_spaces && pattern["Regex"].text() == "\\A\u2581" &&
               content == "\u2581\u2581") {
      doubles_space = true;
    } else {
      refuse_kind(origin, fmt::format("has byte fallback with a {} normalizer", type));
    }
  }
  vocabulary.normalizes_spaces = marks_spaces;
  std::vector<const Json*> steps = steps_of(tokenizer["pre_tokenizer"], "pretokenizers");
  if (!steps.empty() && read_whole_pieces(*steps.back(), vocabulary)) steps.pop_back();
  for (const Json* step : steps) {
    const std::string& type = (*step)["type"].text();
    // Gemma's class splits at spaces when none is left.
    if (type == "Split" && marks_spaces && (*step)["pattern"]["String"].text() == " " &&
        (*step)["invert"].boolean() != true) {
      continue;
    }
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
  if (!doubles_space) return;
  if (vocabulary.space_prefix != SpacePrefix::kEveryBarePart) {
    refuse_kind(origin, "has byte fallback with a Replace normalizer");
  }
  vocabulary.space_prefix = SpacePrefix::kDoubled;
}

// Only Llama's and Code Llama's classes let the settings overrule the steps.
void read_prefix_setting(const Json& settings, const Json& config, Vocabulary& vocabulary) {
  const std::optional<bool> adds_space = settings["add_prefix_space"].boolean();
  const std::optional<bool> is_legacy = settings["legacy"].boolean();
  const SpacePrefix own = vocabulary.space_prefix;
  const bool agrees =
      adds_space == (own != SpacePrefix::kNone) &&
      (own == SpacePrefix::kNone || is_legacy != (own == SpacePrefix::kFirstBarePart));
  if (!adds_space || agrees || !tokenizer_class(settings, config).ends_with("LlamaTokenizer") ||
      has_word("mistral mixtral ministral", config["model_type"].text())) {
    return;
  }
  const SpacePrefix prefix =
      is_legacy == true ? SpacePrefix::kEveryBarePart : SpacePrefix::kFirstBarePart;
  vocabulary.space_prefix = *adds_space ? prefix : SpacePrefix::kNone;
}

void read_listed_tokens(const Json& model, const std::string& origin, Vocabulary& vocabulary) {
  set_normal_tokens(vocabulary, origin, model["vocab"]);
  for (const Json& merge : model["merges"].items()) {
    const std::span<const Json> pair = merge.items();
    const auto side = [&](size_t i) { return replace_all(pair[i].text(), " ", "\u0120"); };
    vocabulary.merges.push_back(pair.size() == 2 ? side(0) + ' ' + side(1) : merge.text());
  }
  check_merges(vocabulary, origin);
  drop_repeated_merges(vocabulary);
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

// Whether the merges make every piece that the scores would, and in their order.
bool follows_scores(const std::vector<std::string>& merges, const SentencePieceModel& model) {
  std::unordered_map<std::string_view, float> scores;
  for (const SentencePieceModel::Piece& piece : model.pieces) {
    if (piece.type == kNormalToken) scores.emplace(piece.text, piece.score);
  }
  std::vector<float> listed;
  auto unmade = scores;
  for (const std::string& merge : merges) {
    const auto made = scores.find(replace_all(merge, " ", ""));
    if (made == scores.end()) continue;
    listed.push_back(made->second);
    unmade.erase(made->first);
  }
  for (const auto& [piece, score] : unmade) {
    for (size_t cut = 1; cut < piece.size(); ++cut) {
      if (scores.contains(piece.substr(0, cut)) && scores.contains(piece.substr(cut))) return false;
    }
  }
  return std::ranges::is_sorted(listed, std::greater());
}

// Whether tokenizer.json too takes whole the pieces that the model does. The first three are every
// class's own, and a Split step may stand for the user-defined ones.
bool adds_same_pieces(const Json& tokenizer, const SentencePieceModel& model) {
  std::set<uint64_t> added{0, 1, 2};
  for (const Json& token : tokenizer["added_tokens"].items()) {
    added.insert(token_id_of(token["id"]).value_or(0));
  }
  const bool splits = has_step(steps_of(tokenizer["pre_tokenizer"], "pretokenizers"), "Split");
  for (uint64_t id = 0; id < model.pieces.size(); ++id) {
    const auto type = model.pieces[id].type;
    const bool is_whole = type == kControlToken || (type == kUserDefinedToken && !splits);
    if (is_whole && !added.contains(id)) return false;
  }
  return true;
}

void read_pieces(const Json& tokenizer, const std::string& origin, const InputFile* pieces,
                 Vocabulary& vocabulary) {
  const Json& model = tokenizer["model"];
  read_listed_tokens(model, origin, vocabulary);
  if (pieces != nullptr) {
    SentencePieceModel original = parse_sentence_piece(*pieces);
    if (has_same_pieces(model["vocab"], original) && adds_same_pieces(tokenizer, original) &&
        follows_scores(vocabulary.merges, original)) {
      // Fine-tunes rename reserved pieces in tokenizer.json alone.
      for (size_t id = 0; id < original.pieces.size(); ++id) {
        original.pieces[id].text = vocabulary.tokens[id];
      }
      vocabulary.merges.clear();
      set_pieces(vocabulary, pieces->path, original);
      return;
    }
  }
  derive_pieces(origin, vocabulary);
}

// The tokens that a step of a post-processor makes of a text, which is null among them. Each is an
// id or, where the step lists none, a spelling.
std::vector<const Json*> template_of(const Json& step, const std::string& origin) {
  const std::string& type = step["type"].text();
  if (type == "ByteLevel") return {nullptr};
  if (has_word("RobertaProcessing BertProcessing", type) && step["cls"].items().size() == 2 &&
      step["sep"].items().size() == 2) {
    return {&step["cls"].items()[1], nullptr, &step["sep"].items()[1]};
  }
  if (!step["single"].is_array()) {
    refuse_kind(origin, fmt::format("has a {} post-processor", type));
  }
  std::vector<const Json*> ids;
  for (const Json& item : step["single"].items()) {
    const Json& token = item["SpecialToken"];
    if (token.is_null()) {
      ids.push_back(nullptr);
      continue;
    }
    const Json& listed = step["special_tokens"][token["id"].text()]["ids"];
    if (listed.is_null() && token["id"].is_string()) ids.push_back(&token["id"]);
    for (const Json& id : listed.items()) ids.push_back(&id);
  }
  return ids;
}

Framing read_post_processor(const Json& tokenizer, const std::string& origin,
                            const Vocabulary& vocabulary) {
  Framing framing;
  for (const Json* step : steps_of(tokenizer["post_processor"], "processors")) {
    std::optional<uint32_t>* side = &framing.first;
    for (const Json* item : template_of(*step, origin)) {
      if (item == nullptr && side == &framing.first) {
        side = &framing.last;
        continue;
      }
      const auto id = item == nullptr ? std::nullopt : find_token(vocabulary, *item);
      if (*side || !id) {
        fail_input(
            "{}: its post_processor does more than put one of the model's tokens on either side "
            "of a text; remove the rest, and write it in each prompt",
            origin);
      }
      *side = id;
    }
  }
  return framing;
}

}  // namespace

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

Framing read_tokenizer_json(const Checkpoint& checkpoint, const InputFile& input,
                            const Json& settings, Vocabulary& vocabulary) {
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
  if (model["dropout"].number().value_or(0) != 0) {
    fail_input("{}: sets dropout, which skips merges at random in training; make it null",
               input.path);
  }

  if (has_step(steps_of(tokenizer["pre_tokenizer"], "pretokenizers"), "ByteLevel")) {
    vocabulary.composes = has_step(steps_of(tokenizer["normalizer"], "normalizers"), "NFC");
    read_listed_tokens(model, input.path, vocabulary);
  } else if (model["byte_fallback"].boolean() == true) {
    start_sentence_piece(vocabulary, input.path);
    read_pieces(tokenizer, input.path, checkpoint.companion("tokenizer.model"), vocabulary);
    read_piece_steps(tokenizer, input.path, vocabulary);
    read_prefix_setting(settings, checkpoint.config(), vocabulary);
  } else {
    refuse_kind(input.path, "has neither a ByteLevel step nor byte fallback");
  }
  read_added_tokens(tokenizer["added_tokens"], input.path, vocabulary);
  if (!vocabulary.merges.empty() && vocabulary.is_sentence_piece() &&
      model["ignore_merges"].boolean() == true && !merges_make_every_token(vocabulary)) {
    refuse_kind(input.path, "has byte fallback with ignore_merges");
  }
  if (vocabulary.pre_tokenizer.empty()) {
    vocabulary.pre_tokenizer =
        recognise_pre_tokenizer(tokenizer, settings, checkpoint.config(), input.path, vocabulary);
  }
  return read_post_processor(tokenizer, input.path, vocabulary);
}

}  // namespace kconv
