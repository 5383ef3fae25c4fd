#include <algorithm>
#include <cmath>
#include <numeric>

#include "quant/codebook.h"
#include "quant/codec.h"
#include "tests/support/files.h"
#include "tests/support/targets.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

using Values = std::span<const float>;

// ggml's relative RMS error on Gaussian weights: its better one, with a flat importance or none.
const std::map<std::string_view, double> kGgmlErrors{
    {"Q4_0", .0817},    {"Q4_1", .0700},  {"Q5_0", .0405},    {"Q5_1", .0338},   {"Q8_0", .0054},
    {"Q2_K", .2679},    {"Q3_K", .1444},  {"Q4_K", .0708},    {"Q5_K", .0354},   {"Q6_K", .0173},
    {"IQ1_S", .4859},   {"IQ1_M", .4512}, {"IQ2_XXS", .3434}, {"IQ2_XS", .2993}, {"IQ2_S", .2492},
    {"IQ3_XXS", .1808}, {"IQ3_S", .1374}, {"IQ4_NL", .0750},  {"IQ4_XS", .0757}, {"TQ1_0", .8076},
    {"TQ2_0", .8076},   {"MXFP4", .1143}};

class Encoder : public testing::TestWithParam<std::string_view> {
 protected:
  std::vector<uint8_t> encoded(Values weights, Values importance = {}) const {
    std::vector<uint8_t> blocks(codec_.bytes_for(weights.size()));
    codec_.encode(weights, blocks, importance);
    return blocks;
  }

  std::vector<float> rounded(Values weights, Values importance = {}) const {
    std::vector<float> back(weights.size());
    codec_.decode(encoded(weights, importance), back);
    return back;
  }

  // Eleven blocks of 256, which is ragged for every vector width.
  std::vector<float> awkward_weights() const {
    std::vector<float> weights = gaussian(size_t{11} * 256);
    const auto block = [&](size_t index) { return std::span(weights).subspan(256 * index, 256); };
    std::ranges::fill(block(0), 0);
    std::ranges::fill(block(1), -0.0F);
    std::ranges::fill(block(2), 0.25F);
    std::ranges::fill(block(3), -3);
    block(4)[77] = 900;
    for (float& weight : block(5)) weight *= 1e-38F;
    for (float& weight : block(6)) weight *= 1e-4F;
    for (float& weight : block(7)) weight = std::abs(weight) + 1;
    for (float& weight : block(8)) weight = std::copysign(codec_.limit, weight);
    block(9)[3] = -codec_.limit;
    return weights;
  }

  const Codec& codec_ = *std::ranges::find(kCodecs, GetParam(), &Codec::name);
};

std::vector<float> uneven_importance(size_t columns) {
  std::vector<float> importance = gaussian(columns, 3, 2);
  for (float& value : importance) value = std::exp(value);
  return importance;
}

std::vector<std::vector<float>> awkward_importances() {
  std::vector<std::vector<float>> all{{}, uneven_importance(256)};
  for (const float flat : {0.0F, -0.0F, 1e-44F, kF32.limit}) all.emplace_back(256, flat);
  all.emplace_back(256, 0)[77] = kF32.limit;
  all.emplace_back(256, 1)[77] = 0;
  return all;
}

TEST_P(Encoder, HasLessErrorThanGgmlOnGaussianWeights) {
  const std::vector<float> weights = gaussian(size_t{64} * 2048);
  EXPECT_LT(relative_error(weights, rounded(weights, std::vector(2048, 1.0F))),
            kGgmlErrors.at(codec_.name));
}

TEST_P(Encoder, SpendsItsPrecisionWhereImportanceIs) {
  const std::vector<float> weights = gaussian(size_t{16} * 768);
  const std::vector<float> importance = uneven_importance(768);
  const double guided = relative_error(weights, rounded(weights, importance), importance);
  const double blind = relative_error(weights, rounded(weights), importance);
  if (codec_.weighs_columns()) {
    EXPECT_LT(guided, blind);
  } else {
    EXPECT_EQ(guided, blind);
  }
}

TEST_P(Encoder, GivesTheSameBytesOnEveryTargetAndInAnyBatches) {
  std::vector<float> weights = gaussian(size_t{7} * 256, 2);
  std::ranges::copy(awkward_weights(), std::back_inserter(weights));
  std::vector<float> importance = uneven_importance(768);
  std::fill_n(&importance[300], 300, 0);
  for (const Values given : {Values(), Values(importance)}) {
    std::vector<uint8_t> block_by_block;
    for (size_t i = 0; i < weights.size(); i += codec_.block_weights) {
      const Values own = given.empty() ? given : given.subspan(i % 768, codec_.block_weights);
      std::ranges::copy(encoded(Values(weights).subspan(i, codec_.block_weights), own),
                        std::back_inserter(block_by_block));
    }
    on_every_target([&] { EXPECT_TRUE(encoded(weights, given) == block_by_block); });
  }
}

TEST_P(Encoder, KeepsAwkwardBlocksFiniteAndClose) {
  const std::vector<float> weights = awkward_weights();
  const double usual = std::min(kGgmlErrors.at(codec_.name), 0.5);
  for (const std::vector<float>& importance : awkward_importances()) {
    const std::vector<float> back = rounded(weights, importance);
    EXPECT_FALSE(find_beyond(back, kF32.limit));
    EXPECT_THAT(Values(back).first(512), testing::Each(0));
    const auto error_of = [&](size_t block) {
      return relative_error(Values(weights).subspan(256 * block, 256),
                            Values(back).subspan(256 * block, 256));
    };
    if (!std::ranges::all_of(importance, [&](float value) { return value == importance[0]; })) {
      continue;
    }
    for (const size_t block : {2, 3, 7, 8}) EXPECT_LT(error_of(block), 0.25 + usual) << block;
    // IQ2 has no zero, and an outlier's 31 neighbours are at least 8/43 of it: an error of 0.72.
    const double beside_outlier = codec_.name.starts_with("IQ2") ? 0.75 : 0.25 + usual;
    for (const size_t block : {4, 9}) EXPECT_LT(error_of(block), beside_outlier) << block;
    for (const size_t block : {5, 6}) EXPECT_LT(error_of(block), 1.01) << block;
    EXPECT_LT(error_of(10), 1.25 * usual);
  }
}

TEST_P(Encoder, HasTheSameErrorAtAnyUsualMagnitude) {
  const std::vector<float> usual = gaussian(4096);
  for (const float factor : {0x1p-4F, 0x1p16F}) {
    std::vector<float> weights = usual;
    for (float& weight : weights) weight *= factor;
    EXPECT_NEAR(relative_error(weights, rounded(weights)) / relative_error(usual, rounded(usual)),
                1, 0.06);
  }
}

std::vector<std::string_view> block_encoders() {
  std::vector<std::string_view> names;
  for (const Codec& codec : kCodecs) {
    if (codec.encoder != nullptr && !codec.is_float()) names.push_back(codec.name);
  }
  return names;
}

INSTANTIATE_TEST_SUITE_P(Every, Encoder, testing::ValuesIn(block_encoders()),
                         [](const auto& test) { return std::string(test.param); });

void expect_kept(const Codec& codec, Values levels, float scale) {
  std::vector<float> weights(1024);
  for (size_t i = 0; i < weights.size(); ++i) {
    weights[i] = scale * levels[(i * i / 32 + i) % levels.size()];
  }
  for (size_t i = 0; i < weights.size(); i += 32) weights[i] = scale * levels[0];
  for (const std::vector<float>& importance : {std::vector<float>(), uneven_importance(512)}) {
    std::vector<uint8_t> blocks(codec.bytes_for(weights.size()));
    std::vector<float> back(weights.size());
    codec.encode(weights, blocks, importance);
    codec.decode(blocks, back);
    EXPECT_TRUE(back == weights) << codec.name << " at " << scale;
  }
}

TEST(Encoders, KeepWeightsThatAreOnTheirGridAlready) {
  std::vector<float> int4(16);
  std::iota(int4.begin(), int4.end(), -8);
  expect_kept(kQ4_0, int4, 0.0107421875F);
  expect_kept(kQ4_0, Values(int4).subspan(1), 0.0107421875F);
  expect_kept(
      kIQ4_NL,
      std::vector<float>{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
      0x3p-12F);
  for (const Codec* codec : {&kTQ1_0, &kTQ2_0}) {
    expect_kept(*codec, std::vector<float>{1, 0, -1}, 0.40625F);
  }
  for (const float scale : {0x1p-126F, 0x1p-7F, 0x1p125F}) {
    expect_kept(kMXFP4,
                std::vector<float>{-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6},
                scale);
    expect_kept(kMXFP4, std::vector<float>{3, -2, 0.5, 0}, scale);
  }
}

double error_on(const Codec& codec, Values weights) {
  std::vector<uint8_t> blocks(codec.bytes_for(weights.size()));
  std::vector<float> back(weights.size());
  codec.encode(weights, blocks, uneven_importance(512));
  codec.decode(blocks, back);
  return relative_error(weights, back);
}

TEST(Encoders, FindTheCoarserGridOfWeightsThatWereQuantizedBefore) {
  std::vector<float> int4 = gaussian(8192);
  std::vector<float> ternary = int4;
  for (float& weight : ternary) {
    weight = 0.03F * std::clamp(std::round(weight / 0.016F), -1.0F, 1.0F);
  }
  EXPECT_LT(error_on(kQ2_K, ternary), 0.01);

  for (size_t first = 0; first < int4.size(); first += 32) {
    const std::span group = std::span(int4).subspan(first, 32);
    const float scale =
        std::abs(std::ranges::max(group, {}, [](float x) { return std::abs(x); })) / 7.5F;
    for (float& weight : group) weight = scale * std::min(std::round(weight / scale), 7.0F);
  }
  for (const Codec* codec : {&kQ4_1, &kQ5_1, &kQ4_K, &kQ5_K}) {
    EXPECT_LT(error_on(*codec, int4), kGgmlErrors.at(codec->name) / 2) << codec->name;
  }
}

// Given the scales that it chose, no entry may be nearer than the one that the search found.
TEST(Encoders, FindTheNearestEntryInTheWholeCodebook) {
  const std::vector<float> weights = gaussian(1024);
  const std::vector<float> importance = uneven_importance(1024);
  std::vector<uint8_t> blocks(kIQ2_S.bytes_for(1024));
  std::vector<float> back(1024);
  kIQ2_S.encode(weights, blocks, importance);
  kIQ2_S.decode(blocks, back);
  double found = 0;
  double best = 0;
  for (size_t first = 0; first < 1024; first += 8) {
    const uint8_t* block = &blocks[first / 256 * kIQ2_S.block_bytes];
    const int code = block[74 + first % 256 / 32] >> (4 * (first / 16 % 2)) & 15;
    const double scale = f16_at(block) * 0.125 * (2 * code + 1);
    double least = INFINITY;
    for (const std::array<float, 8>& entry : iq2_s_codebook().entries) {
      double cost = 0;
      for (size_t i = 0; i < 8; ++i) {
        cost +=
            importance[first + i] * std::pow(std::abs(weights[first + i]) - scale * entry[i], 2);
      }
      least = std::min(least, cost);
    }
    best += least;
    for (size_t i = first; i < first + 8; ++i) {
      found += importance[i] * std::pow(weights[i] - back[i], 2);
    }
  }
  // d is refitted after the entries are chosen, which moves a few borders.
  EXPECT_NEAR(found / best, 1, 0.02);
}

}  // namespace
}  // namespace kconv
