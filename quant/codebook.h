// The codebooks of the IQ1, IQ2 and IQ3 types.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace kconv {

// An entry has kWidth weights, each one of a few levels. Its key holds their numbers, from the low
// bits up. Immutable, and so safe to share between threads.
template <size_t kWidth>
struct Codebook {
  static constexpr size_t kLevels = kWidth == 8 ? 3 : 8;
  static constexpr size_t kLevelBits = kWidth == 8 ? 2 : 3;
  static constexpr size_t kHalfBits = kLevelBits * kWidth / 2;
  // How many ways there are to choose the levels of a quarter of an entry, and of a half.
  static constexpr size_t kQuarters = kWidth == 8 ? 9 : 8;
  static constexpr size_t kHalves = kQuarters * kQuarters;
  static constexpr size_t kMostSlots = 256;

  // The entries as a program that finds the cheapest, given the cost of each way to choose each
  // quarter. The ways are numbered in base kLevels. The first slots hold the costs of the first
  // halves, and each fork fills the next slot with the less of two others.
  using Fork = std::array<uint16_t, 2>;
  using Branch = std::array<uint16_t, 4>;
  // A second half. Its branches list slots that cover the first halves that it goes with.
  struct Row {
    uint16_t third, fourth;  // its quarters
    uint32_t key;            // with zeros for the first half
    uint32_t end_branch;
  };

  // `keys` are in the order of the entries' codes.
  Codebook(std::span<const uint16_t> keys, const std::array<float, 16>& level_values);

  std::array<float, 16> levels;
  std::vector<std::array<float, kWidth>> entries;  // by code
  std::vector<uint16_t> codes;                     // by key
  std::vector<Fork> forks;
  std::vector<Branch> branches;
  std::vector<Row> rows;
};

// Each is built on first use, in milliseconds.
const Codebook<8>& iq1_codebook();
const Codebook<8>& iq2_xxs_codebook();
const Codebook<8>& iq2_xs_codebook();
const Codebook<8>& iq2_s_codebook();
const Codebook<4>& iq3_xxs_codebook();
const Codebook<4>& iq3_s_codebook();

}  // namespace kconv
