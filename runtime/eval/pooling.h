// How an embedding model or a reranker turns its states into a result. Logits do not show that.
#pragma once

#include "convert/models/architecture.h"

namespace kconv {

struct Pooling {
  uint32_t type = 0;      // llama.cpp's pooling_type; 0 for none
  bool has_head = false;  // a classifier or a dense layer follows, and krun does not run it

  static Pooling of(const Model& model) {
    return {static_cast<uint32_t>(model.metadata.count(model.key("pooling_type"), 0)),
            model.find("cls.output.weight") != nullptr || model.find("dense_2.weight") != nullptr};
  }
  bool operator==(const Pooling&) const = default;
};

}  // namespace kconv
