#include "convert/plan_source.h"

#include <algorithm>
#include <iterator>

#include "formats/io/path.h"

namespace kconv {

std::vector<const InputFile*> PlanSource::inputs() const {
  std::vector<const InputFile*> all;
  for (const auto& input : gguf != nullptr ? gguf->inputs : checkpoint->inputs()) {
    all.push_back(input.get());
  }
  if (imatrix != nullptr) all.push_back(imatrix);
  return all;
}

std::vector<const InputFile*> PlanSource::bulk_inputs() const {
  std::vector<const InputFile*> bulk = shards();
  if (checkpoint != nullptr) {
    // Such as those of sentence-transformers' modules.
    std::ranges::copy_if(
        checkpoint->companions(), std::back_inserter(bulk), [](const InputFile* input) {
          return input->name.ends_with(".safetensors") || input->name.ends_with(".bin");
        });
  }
  if (imatrix != nullptr) bulk.push_back(imatrix);
  return bulk;
}

std::vector<const InputFile*> PlanSource::shards() const {
  if (gguf == nullptr) return checkpoint->shards();
  std::vector<const InputFile*> splits = inputs();
  splits.resize(gguf->inputs.size());
  return splits;
}

bool PlanSource::has_consumed() const {
  return std::ranges::any_of(shards(),
                             [](const InputFile* shard) { return shard->status.is_consumed; });
}

void PlanSource::for_each_tensor(
    const std::function<void(const std::string&, std::string_view, const Shape&, const Extent&)>&
        visit) const {
  if (gguf != nullptr) {
    for (const GgufTensor& tensor : gguf->tensors) {
      visit(tensor.name, tensor.codec->name, tensor.shape, tensor.data);
    }
    return;
  }
  for (const StoredTensor& tensor : checkpoint->tensors()) {
    visit(tensor.name, tensor.dtype->name, tensor.shape, tensor.data);
  }
}

std::string PlanSource::folder() const {
  return gguf != nullptr ? parent_path(gguf->inputs.front()->path) : checkpoint->folder();
}

size_t PlanSource::tensor_count() const {
  return gguf != nullptr ? gguf->tensors.size() : checkpoint->tensors().size();
}

}  // namespace kconv
