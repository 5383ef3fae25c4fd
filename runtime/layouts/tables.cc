#include "runtime/layouts/tables.h"

#include <algorithm>

#include "quant/codebook.h"

namespace kconv {
namespace {

template <size_t kWidth>
WordCodebook in_words(const Codebook<kWidth>& codebook, float factor, float zero) {
  std::array<uint8_t, 16> levels{};
  for (size_t level = 0; level < codebook.kLevels; ++level) {
    levels[level] = static_cast<uint8_t>(codebook.levels[level] * factor + zero);
  }
  WordCodebook words{byte_table(levels)};
  for (size_t code = 0; code < codebook.entries.size(); ++code) {
    for (size_t k = 0; k < kWidth; ++k) {
      const auto level =
          std::ranges::find(codebook.levels, codebook.entries[code][k]) - codebook.levels.begin();
      words.entries.at(code) |= static_cast<uint32_t>(level) << (8 * (k % 4) + 4 * (k / 4));
    }
  }
  return words;
}

template <auto kCodebook, int kFactor = 1, int kZero = 0>
const WordCodebook* built_once() {
  static const WordCodebook words = in_words(kCodebook(), kFactor, kZero);
  return &words;
}

}  // namespace

const WordCodebook* word_codebook(const Codec& codec) {
  if (codec == kIQ1_S || codec == kIQ1_M) return built_once<iq1_codebook, 8, 8>();
  if (codec == kIQ2_XXS) return built_once<iq2_xxs_codebook>();
  if (codec == kIQ2_XS) return built_once<iq2_xs_codebook>();
  if (codec == kIQ2_S) return built_once<iq2_s_codebook>();
  if (codec == kIQ3_XXS) return built_once<iq3_xxs_codebook>();
  if (codec == kIQ3_S) return built_once<iq3_s_codebook>();
  return nullptr;
}

}  // namespace kconv
