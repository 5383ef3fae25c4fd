#include "convert/models/gguf_model.h"

#include "quant/error.h"

namespace kconv {

Model model_of(const GgufModel& source, Checks checks) {
  if (is_spine(source.metadata)) {
    fail_input(
        "{}: is a spine, whose experts are in files of their own; convert the model's checkpoint "
        "instead",
        source.metadata.origin());
  }
  Model model{source.metadata};
  remove_layout_keys(model.metadata);
  for (const GgufTensor& tensor : source.tensors) {
    model.tensors.push_back({tensor.name, stored_tensor(tensor.name, *tensor.codec, tensor.shape,
                                                        tensor.data, checks)});
  }
  return model;
}

}  // namespace kconv
