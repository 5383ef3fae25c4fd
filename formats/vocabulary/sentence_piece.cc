#include "formats/vocabulary/sentence_piece.h"

#include <bit>

#include "formats/limits.h"
#include "formats/vocabulary/protobuf.h"
#include "formats/vocabulary/token_files.h"
#include "quant/error.h"

namespace kconv {
namespace {

// The numbers of the fields, by message.
enum ModelField : uint8_t { kPieceField = 1, kTrainerField = 2, kNormalizerField = 3 };
enum PieceField : uint8_t { kTextField = 1, kScoreField = 2, kTypeField = 3 };
enum TrainerField : uint8_t {
  kAlgorithmField = 3,
  kSpaceAsSuffixField = 24,
  kByteFallbackField = 35,
  kUnknownIdField = 40,
  kBosIdField = 41,
  kEosIdField = 42,
  kPaddingIdField = 43,
};
enum NormalizerField : uint8_t {
  kCharsMapField = 2,
  kDummyPrefixField = 3,
  kTrimSpacesField = 4,
  kEscapeSpacesField = 5,
};
constexpr uint64_t kUnigramAlgorithm = 1;
constexpr uint64_t kBpeAlgorithm = 2;

[[noreturn]] void refuse_damaged(const InputFile& input) {
  fail_input("{}: is cut short, or is not a SentencePiece model; download this file again",
             input.path);
}

std::vector<ProtobufField> fields_of(std::string_view message, const InputFile& input) {
  std::optional<std::vector<ProtobufField>> fields = parse_protobuf(message);
  if (!fields) refuse_damaged(input);
  return std::move(*fields);
}

// The last of that number, or the default that the schema gives it.
ProtobufField field_of(const std::vector<ProtobufField>& fields, uint64_t number,
                       uint64_t fallback = 0) {
  ProtobufField found{number, fallback};
  for (const ProtobufField& field : fields) {
    if (field.number == number) found = field;
  }
  return found;
}

SentencePieceModel::Piece parse_piece(std::string_view message, const InputFile& input) {
  const std::vector<ProtobufField> fields = fields_of(message, input);
  const std::string_view text = field_of(fields, kTextField).bytes;
  const uint64_t type = field_of(fields, kTypeField, kNormalToken).value;
  if (text.empty() || !is_utf8(text) || type < kNormalToken || type > kByteToken) {
    refuse_damaged(input);
  }
  const auto score_bits = static_cast<uint32_t>(field_of(fields, kScoreField).value);
  return {std::string(text), std::bit_cast<float>(score_bits), static_cast<int32_t>(type)};
}

std::string_view find_obstacle(const std::vector<ProtobufField>& trainer,
                               const std::vector<ProtobufField>& normalizer) {
  const uint64_t algorithm = field_of(trainer, kAlgorithmField, kUnigramAlgorithm).value;
  if (algorithm == kUnigramAlgorithm) return "is a unigram model";
  if (algorithm != kBpeAlgorithm) return "is a word or character model";
  if (!field_of(normalizer, kCharsMapField).bytes.empty()) {
    return "normalizes text with a precompiled_charsmap";
  }
  if (field_of(normalizer, kTrimSpacesField, 1).value != 0) return "has remove_extra_whitespaces";
  if (field_of(normalizer, kEscapeSpacesField, 1).value == 0) return "lacks escape_whitespaces";
  if (field_of(trainer, kSpaceAsSuffixField).value != 0) return "has treat_whitespace_as_suffix";
  if (field_of(trainer, kByteFallbackField).value == 0) return "lacks byte_fallback";
  return {};
}

}  // namespace

SentencePieceModel parse_sentence_piece(const InputFile& input) {
  const std::string message = read_within(kTokenFileLimit, *input.file, input.path);
  const std::vector<ProtobufField> fields = fields_of(message, input);
  SentencePieceModel model;
  for (const ProtobufField& field : fields) {
    if (field.number != kPieceField) continue;
    kTokenLimit.check(model.pieces.size() + 1, input.path);
    model.pieces.push_back(parse_piece(field.bytes, input));
  }
  const auto trainer = fields_of(field_of(fields, kTrainerField).bytes, input);
  const auto normalizer = fields_of(field_of(fields, kNormalizerField).bytes, input);
  if (model.pieces.empty() || trainer.empty() || normalizer.empty()) refuse_damaged(input);
  // An id of -1, for none, is beyond any vocabulary.
  model.special_ids = {{"unknown", field_of(trainer, kUnknownIdField, 0).value},
                       {"bos", field_of(trainer, kBosIdField, 1).value},
                       {"eos", field_of(trainer, kEosIdField, 2).value},
                       {"padding", field_of(trainer, kPaddingIdField, UINT64_MAX).value}};
  model.adds_space = field_of(normalizer, kDummyPrefixField, 1).value != 0;
  model.obstacle = find_obstacle(trainer, normalizer);
  return model;
}

void set_pieces(Vocabulary& vocabulary, const std::string& origin,
                const SentencePieceModel& model) {
  for (size_t id = 0; id < model.pieces.size(); ++id) {
    const auto& [text, score, type] = model.pieces[id];
    set_token(vocabulary, origin, id, text, type);
    if (type == kUserDefinedToken) set_whole_piece(vocabulary, static_cast<uint32_t>(id));
    vocabulary.scores[id] = score;
  }
  for (const auto& [kind, id] : model.special_ids) {
    if (id < model.pieces.size()) vocabulary.special_ids[kind] = static_cast<uint32_t>(id);
  }
}

void read_sentence_piece(const InputFile& input, const Json& settings, Vocabulary& vocabulary) {
  const SentencePieceModel model = parse_sentence_piece(input);
  if (!model.obstacle.empty()) {
    fail_input(
        "{}: {}, which llama.cpp's SentencePiece tokenizer cannot follow; use \"kconv dequant\", "
        "or give token ids to \"krun logits\"",
        input.path, model.obstacle);
  }
  start_sentence_piece(vocabulary, input.path);
  set_pieces(vocabulary, input.path, model);
  vocabulary.adds_bos = vocabulary.special_ids.contains("bos");
  if (settings["add_prefix_space"].boolean().value_or(model.adds_space)) {
    const bool is_legacy = settings["legacy"].boolean().value_or(true);
    vocabulary.space_prefix = is_legacy ? SpacePrefix::kEveryPart : SpacePrefix::kFirstBarePart;
  }
}

}  // namespace kconv
