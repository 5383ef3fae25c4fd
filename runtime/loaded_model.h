#pragma once

#include "convert/models/architecture.h"
#include "formats/gguf.h"
#include "formats/vocabulary/vocabulary.h"

namespace kconv {

// A checkpoint or a GGUF, open, and seen the same way: GGUF's keys and names over lazy tensors.
class LoadedModel {
 public:
  // `typed` is anything that locate_model() takes.
  LoadedModel(FileSystem& files, const std::string& typed);

  const Model& model() const { return model_; }
  const InputFiles& inputs() const { return checkpoint_ ? checkpoint_->inputs() : gguf_.inputs; }
  Vocabulary vocabulary() const;

 private:
  std::unique_ptr<Checkpoint> checkpoint_;
  GgufModel gguf_;
  Model model_;
};

}  // namespace kconv
