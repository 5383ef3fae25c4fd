#include "convert/plan_source.h"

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
  if (gguf != nullptr) return inputs();
  std::vector<const InputFile*> bulk = checkpoint->shards();
  if (imatrix != nullptr) bulk.push_back(imatrix);
  return bulk;
}

std::string PlanSource::folder() const {
  return gguf != nullptr ? parent_path(gguf->inputs.front()->path) : checkpoint->folder();
}

size_t PlanSource::tensor_count() const {
  return gguf != nullptr ? gguf->tensors.size() : checkpoint->tensors().size();
}

}  // namespace kconv
