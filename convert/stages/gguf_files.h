// Lays tensors out as one GGUF or as splits.
#pragma once

#include "convert/plan.h"

namespace kconv {

inline constexpr uint64_t kNoLimit = UINT64_MAX;

struct SplitOptions {
  uint64_t most_bytes = kNoLimit;
  uint64_t most_tensors = kNoLimit;
  bool starts_empty = false;  // the first split holds only the keys

  void add_options(Plan& plan) const;
};

struct SplitLayout {
  std::vector<size_t> starts;  // each file's first section, and then the number of sections
  bool is_numbered;            // as splits are, which a single file need not be
};

// Without `metadata` the limit in bytes is of the tensors alone, as llama-gguf-split has it, and
// with it of whole files. A tensor that is larger than the limit gets a note.
SplitLayout choose_splits(std::span<const Section> sections, const SplitOptions& options,
                          const GgufMetadata* metadata, std::vector<std::string>& notes);

// Of all the files that add_gguf_files() would add.
uint64_t gguf_files_bytes(GgufMetadata metadata, std::span<const Section> sections,
                          const SplitLayout& layout);

// Adds the files to a plan that has its source and artifact.
void add_gguf_files(Plan& plan, GgufMetadata metadata, std::vector<Section> sections,
                    const SplitLayout& layout);

}  // namespace kconv
