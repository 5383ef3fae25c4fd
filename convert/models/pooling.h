// Embedding models and rerankers: a decoder, and then the modules of sentence-transformers that its
// modules.json lists.
#pragma once

#include "convert/models/architecture.h"

namespace kconv {

// Whether the model ends in an embedding, and so needs no head.
bool pools_states(const Checkpoint& checkpoint);

// Adds the keys and tensors by which llama.cpp applies the modules, and refuses any other module.
void describe_pooling(const Checkpoint& checkpoint, Model& model);

// Gives a reranker the prompt in which llama.cpp's server puts a query and a document. Returns a
// "place: cause" for each setting of sentence-transformers that a GGUF cannot hold.
std::vector<std::string> apply_text_settings(const Checkpoint& checkpoint, const Model& model,
                                             Vocabulary& vocabulary);

// Qwen's first rerankers have no modules, and only their names or cards say what they are.
bool is_named_reranker(const Checkpoint& checkpoint);

}  // namespace kconv
