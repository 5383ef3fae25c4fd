// What a model is made of, from its headers alone.
#pragma once

#include <string>
#include <vector>

#include "convert/type_totals.h"
#include "formats/io/file_system.h"
#include "formats/shape.h"

namespace kconv {

struct TensorSummary {
  std::string name;
  std::string_view type;
  Shape shape;
  uint64_t size_bytes;
};

struct FileSummary {
  std::string path;
  uint64_t size_bytes;
  uint64_t hole_bytes = 0;  // part of the size
};

struct ModelSummary {
  std::string_view format;
  std::string architecture;  // empty if the model does not say
  uint64_t layers = 0;
  uint64_t experts_per_layer = 0;
  uint64_t experts_per_token = 0;
  uint64_t expert_weights = 0;  // in routed experts
  std::vector<FileSummary> files;
  std::vector<TensorSummary> tensors;  // a packed module counts as one
  TypeTotals totals;
  std::vector<std::string> notes;
};

// `typed` is anything that locate_model() takes. A checkpoint in an encoding that is not supported
// is summarized as it is stored, with a note.
ModelSummary summarize_model(FileSystem& files, const std::string& typed);

}  // namespace kconv
