// tokenizer.model, a ModelProto of SentencePiece's sentencepiece_model.proto.
#pragma once

#include "formats/vocabulary/vocabulary.h"

namespace kconv {

struct SentencePieceModel {
  struct Piece {
    std::string text;
    float score = 0;
    int32_t type = kNormalToken;  // GGUF took over SentencePiece's numbers
  };

  std::vector<Piece> pieces;
  std::map<std::string, uint64_t> special_ids;
  bool adds_space = true;
  // What it does that a GGUF's "llama" vocabulary cannot, or nothing.
  std::string_view obstacle;
};

SentencePieceModel parse_sentence_piece(const InputFile& input);
void set_pieces(Vocabulary& vocabulary, const std::string& origin, const SentencePieceModel& model);

}  // namespace kconv
