#include "runtime/loaded_model.h"

#include "convert/graph/leaves.h"
#include "formats/model_location.h"

namespace kconv {

LoadedModel::LoadedModel(FileSystem& files, const std::string& typed) {
  const ModelLocation location = locate_model(files, typed);
  if (!location.is_gguf) {
    checkpoint_ = std::make_unique<Checkpoint>(files, location.path);
    model_ = build_model(Weights(*checkpoint_));
    return;
  }
  gguf_ = read_gguf(files, location.path);
  model_.metadata = std::move(gguf_.metadata);
  for (const GgufTensor& tensor : gguf_.tensors) {
    model_.tensors.push_back(
        {tensor.name, stored_tensor(tensor.name, *tensor.codec, tensor.shape, tensor.data)});
  }
}

Vocabulary LoadedModel::vocabulary() const {
  if (!checkpoint_) return read_vocabulary(model_.metadata);
  return read_vocabulary(*checkpoint_, model_.find("token_embd.weight")->rows());
}

}  // namespace kconv
