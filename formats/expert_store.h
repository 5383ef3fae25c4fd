// A folder with one file for each routed expert. See docs/formats.md.
#pragma once

#include <fmt/core.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace kconv {

inline constexpr std::string_view kExpertFolder = "experts";

struct ExpertGeometry {
  uint32_t first_layer;
  uint32_t end_layer;  // one past the last
  uint32_t experts_per_layer;
  uint64_t file_bytes;
};

struct ExpertPreset {
  std::string_view name;
  ExpertGeometry geometry;
};

inline constexpr std::array kExpertPresets{
    ExpertPreset{"kimi-k3", {1, 93, 896, 17'547'264}},
    ExpertPreset{"kimi-k2", {1, 61, 384, 24'772'608}},
};

inline std::string expert_file_name(uint32_t layer, uint32_t expert) {
  return fmt::format("L{}-E{}.bin", layer, expert);
}

}  // namespace kconv
