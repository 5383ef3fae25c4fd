#pragma once

#include "convert/models/architecture.h"

namespace kconv {

// A text shows only the embeddings of its own tokens and positions, so the tables are compared
// directly. Returns the first row that is no nearer to the base's than zeros are, as "row 7 of
// token_embd.weight". No quantization leaves a row that far off.
std::optional<std::string> find_unlike_embedding(const Model& model, const Model& base);

}  // namespace kconv
