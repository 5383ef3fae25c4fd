// A folder with one file for each routed expert. See docs/expert-store.md.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "quant/bytes.h"

namespace kconv {

// The parts of a store.
inline constexpr std::string_view kExpertFolder = "experts";
inline constexpr std::string_view kSpineName = "spine.gguf";
inline constexpr std::string_view kIndexerPrefix = "k31-indexer";
inline constexpr std::string_view kMetaFolder = "meta";
inline constexpr std::string_view kResidentFolder = "resident";

struct ExpertId {
  uint32_t layer;
  uint32_t expert;

  // Only the one spelling that file_name() gives.
  static std::optional<ExpertId> parse(std::string_view file_name);
  std::string file_name() const;
  auto operator<=>(const ExpertId&) const = default;
};

// ds4 takes any such name for an expert, L3-E7.bin.part included.
bool starts_like_expert(std::string_view file_name);

struct ExpertGeometry {
  uint32_t first_layer;
  uint32_t end_layer;  // one past the last
  uint32_t experts_per_layer;
  uint64_t file_bytes;

  // False for what only a damaged file could claim, and tables of that size would exhaust memory.
  bool is_plausible() const;
  // Experts are numbered from 0, layer by layer.
  size_t count() const { return size_t{end_layer - first_layer} * experts_per_layer; }
  ExpertId at(size_t index) const;
  std::optional<size_t> index_of(ExpertId id) const;
  std::optional<size_t> index_of(std::string_view file_name) const;
  // The plain size, or the recoded one.
  bool accepts_size(uint64_t size_bytes) const;
  bool operator==(const ExpertGeometry&) const = default;
};

struct ExpertPreset {
  std::string_view name;
  ExpertGeometry geometry;
};

inline constexpr std::array kExpertPresets{
    ExpertPreset{"kimi-k3", {1, 93, 896, 17'547'264}},
    ExpertPreset{"kimi-k2", {1, 61, 384, 24'772'608}},
};

// `image` has an expert's plain size, and starts with the `file_bytes` of a file whose size was
// accepted. If that file is recoded, makes it plain.
void expand_if_recoded(MutableBytes image, uint64_t file_bytes, const std::string& path);

}  // namespace kconv
