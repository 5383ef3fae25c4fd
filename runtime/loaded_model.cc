#include "runtime/loaded_model.h"

#include "convert/graph/leaves.h"
#include "convert/tensor_scales.h"
#include "formats/model_location.h"
#include "formats/vocabulary/end_tokens.h"
#include "quant/error.h"

namespace kconv {

LoadedModel::LoadedModel(FileSystem& files, const std::string& typed, const StoreOptions& store) {
  const ModelLocation location = locate_model(files, typed);
  if (location.is_gguf) gguf_ = read_gguf(files, location.path);
  if (gguf_.metadata.string("general.type", "") == "krun-base") {
    fail_usage("{}: is a saved base and not a model; give it to \"krun compare --base\"",
               location.path);
  }
  const bool is_store = is_spine(gguf_.metadata);
  if (!is_store && !store.may_be_unused && !(store.homes.empty() && store.indexer.empty())) {
    fail_usage("{}: is not a spine; leave out --experts and --indexer", location.path);
  }
  if (!location.is_gguf) {
    checkpoint_ = std::make_unique<Checkpoint>(files, location.path);
    const Weights weights(*checkpoint_);
    model_ = build_model(weights);
    notes_ = weights.notes();
    return;
  }
  model_.metadata = gguf_.metadata;
  for (const GgufTensor& tensor : gguf_.tensors) {
    if (is_store && is_virtual(tensor.name)) continue;
    model_.tensors.push_back(
        {tensor.name, stored_tensor(tensor.name, *tensor.codec, tensor.shape, tensor.data)});
  }
  fold_in_scales(model_);
  if (!is_store) return;
  experts_ = open_experts(files, gguf_, store);
  indexer_ = attach_indexer(files, experts_->spine(), store, gguf_.inputs, model_);
  if (indexer_.empty()) text_limit_ = limit_without_indexer(files, gguf_, store);
  notes_ = model_.notes;
  translate_spine(model_);
}

Vocabulary LoadedModel::vocabulary() const {
  if (!checkpoint_) {
    Vocabulary result = read_vocabulary(gguf_.metadata);
    retype_end_markers(result);
    return result;
  }
  Vocabulary result = read_vocabulary(*checkpoint_, model_.find("token_embd.weight")->rows());
  define_template_tokens(*checkpoint_, result);
  return result;
}

}  // namespace kconv
