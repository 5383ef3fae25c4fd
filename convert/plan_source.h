#pragma once

#include "formats/checkpoint.h"
#include "formats/gguf.h"

namespace kconv {

// The files that a plan is made from. What it points to must outlive the plan.
struct PlanSource {
  // One of these two.
  const Checkpoint* checkpoint = nullptr;
  const GgufModel* gguf = nullptr;
  const InputFile* imatrix = nullptr;
  // Files that options were read from. They are not read again, but must not be written over.
  std::vector<std::string> option_files;

  // The model's files, each at its index, and then any imatrix.
  std::vector<const InputFile*> inputs() const;
  // Those that hold weights or importance, and so must stay as they are while a job runs.
  std::vector<const InputFile*> bulk_inputs() const;
  std::vector<const InputFile*> shards() const;
  // Whether any of those has been deleted, and stands only by its remains.
  bool has_consumed() const;
  void for_each_tensor(const std::function<void(const std::string& name, std::string_view type,
                                                const Shape&, const Extent&)>& visit) const;
  std::string folder() const;
  size_t tensor_count() const;
};

}  // namespace kconv
