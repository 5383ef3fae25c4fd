// What makes a GGUF a spine: keys that name its expert files, and virtual tensors that stand for
// them. See docs/expert-store.md.
#pragma once

#include "formats/expert_store.h"
#include "formats/gguf.h"
#include "formats/safetensors.h"

namespace kconv {

inline constexpr std::string_view kCompactNoteEnding = ".sparse.json";

// How each of an expert's three matrices is stored: its codes, and then its scales.
struct ExpertPacking {
  const Dtype* scale_type;  // U8 for MXFP4, and a float for INT4
  uint64_t group_weights;

  bool is_mxfp4() const { return scale_type->codec == nullptr; }
  uint64_t scale_bytes(uint64_t weights) const {
    return weights / group_weights * scale_type->bits / 8;
  }
  bool operator==(const ExpertPacking&) const = default;
};

struct StoreKeys {
  ExpertPacking packing;
  uint64_t file_bytes;
  std::string primary_folder;
  std::string second_folder;  // may be empty

  // `metadata` must already name its architecture.
  void write(GgufMetadata& metadata) const;
};

bool is_spine(const GgufMetadata& metadata);
// Of the tensors in a spine, those that have no data.
bool is_virtual(std::string_view tensor_name);

struct Spine {
  // `model` must be a spine. Keys that disagree with each other are an input error.
  explicit Spine(const GgufModel& model);

  std::string name;
  StoreKeys keys;
  ExpertGeometry geometry;
  Shape gate_shape;         // also of up, and the reverse of down
  uint64_t real_bytes = 0;  // where the hole starts, and a compact spine ends
  uint64_t full_bytes = 0;
};

// The text beside a compact spine.
std::string compact_note(uint64_t real_bytes, uint64_t full_bytes);

}  // namespace kconv
