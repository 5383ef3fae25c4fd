#pragma once

#include "convert/plan_source.h"
#include "runtime/store/open_store.h"

namespace kconv {

// A checkpoint, a GGUF or a store, open, and seen the same way: llama.cpp's keys and names over
// lazy tensors. Only a store's experts are apart, in its cache.
class LoadedModel {
 public:
  // `typed` is anything that locate_model() takes.
  LoadedModel(FileSystem& files, const std::string& typed, const StoreOptions& store = {});

  const Model& model() const { return model_; }
  // What names it in errors.
  const std::string& origin() const { return model_.metadata.origin(); }
  const InputFiles& inputs() const { return checkpoint_ ? checkpoint_->inputs() : gguf_.inputs; }
  PlanSource source() const {
    return {.checkpoint = checkpoint_.get(), .gguf = checkpoint_ ? nullptr : &gguf_};
  }
  // Null unless it is a store with an indexer.
  const InputFile* indexer_file() const {
    return indexer_.empty() ? nullptr : indexer_.front().stored.data.input;
  }
  Vocabulary vocabulary() const;
  // Null unless it is a store.
  ExpertCache* experts() const { return experts_.get(); }
  const TextLimit& text_limit() const { return text_limit_; }
  // About a checkpoint's files or a store's parts.
  const std::vector<std::string>& notes() const { return notes_; }

 private:
  std::unique_ptr<Checkpoint> checkpoint_;
  GgufModel gguf_;
  std::vector<IndexerTensor> indexer_;
  std::unique_ptr<ExpertCache> experts_;
  Model model_;
  TextLimit text_limit_;
  std::vector<std::string> notes_;
};

}  // namespace kconv
