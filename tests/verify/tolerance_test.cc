#include "verify/tolerance.h"

#include <cmath>
#include <random>

#include "convert/graph/leaves.h"
#include "tests/support/files.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

TEST(Tolerance, PassesEveryEncoderAndFindsOneBadBlockOrRow) {
  constexpr size_t kColumns = 1024;
  constexpr size_t kRows = 8;
  std::vector<float> weights = gaussian(kRows * kColumns);
  std::vector<float> importance(kColumns, 1);
  // A large weight that matters little, and a row of zeros, as real models have.
  weights[kColumns + 5] = 0.5F;
  importance[5] = 1e-4F;
  std::fill_n(&weights[7 * kColumns], kColumns, 0);
  const TensorPtr source = literal_floats(weights);

  for (const Codec& codec : kCodecs) {
    if (codec.encoder == nullptr) continue;
    SCOPED_TRACE(codec.name);
    std::vector<uint8_t> healthy(codec.bytes_for(weights.size()));
    codec.encode(weights, healthy, importance);
    const auto bad_row = [&](Bytes blocks) {
      std::vector<float> found(weights.size());
      codec.decode(blocks, found);
      const std::optional<Excess> excess =
          find_excess(Tolerance::of(codec, *source), weights, found, kColumns);
      return excess ? excess->row : kRows;
    };
    EXPECT_EQ(bad_row(healthy), kRows);

    const size_t row_bytes = codec.bytes_for(kColumns);
    const size_t block_bytes = codec.bytes_for(std::max(codec.block_weights, 32U));
    std::vector<uint8_t> damaged = healthy;
    std::fill_n(&damaged[3 * row_bytes + block_bytes], block_bytes, 0);
    EXPECT_EQ(bad_row(damaged), 3);
    std::mt19937 random(1);
    std::generate_n(&damaged[2 * row_bytes], 2 * block_bytes, [&] { return random(); });
    EXPECT_EQ(bad_row(damaged), 2);
    damaged = healthy;
    std::swap_ranges(&damaged[4 * row_bytes], &damaged[5 * row_bytes], &damaged[6 * row_bytes]);
    EXPECT_EQ(bad_row(damaged), 4);
  }
}

// Scales of 2 give INT4 steps of 2, so the floats -14 to 14 are rounded by up to 1.
// As llama-quantize leaves one in SmolLM2, with an imatrix of 128 tokens.
TEST(Tolerance, AllowsABlockOfQ5_1ThatIsStretchedButNotOneThatIsNegated) {
  const std::vector<float> exact = gaussian(size_t{64} * 1536);
  const Tolerance tolerance = Tolerance::of(kQ5_1, *literal_floats(exact));
  for (const float factor : {2.94F, -1.F, 8.F}) {
    std::vector<float> found = exact;
    for (float& value : std::span(found).first(32)) value *= factor;
    EXPECT_EQ(find_excess(tolerance, exact, found, 1536).has_value(), factor != 2.94F) << factor;
  }
}

TEST(Tolerance, OfFloatsThatAreRoundedAsTheyAreReadIsThatOfTheirCodes) {
  std::vector<float> exact(256);
  std::vector<float> rounded;
  for (size_t i = 0; i < exact.size(); ++i) {
    exact[i] = -14 + 28.F * static_cast<float>(i * 37 % 256) / 255;
    rounded.push_back(2 * std::round(exact[i] / 2));
  }
  const StoredTensor stored{"m.weight", find_dtype("F32"), {1, 256}};
  const TensorPtr source = literal_floats(exact);
  const Weight weight{"m.weight", source, &stored, "INT4", 4 * exact.size(), true};
  const Tolerance tolerance = Tolerance::of(weight, *source);
  EXPECT_FALSE(find_excess(tolerance, exact, rounded, 256).has_value());
  std::ranges::reverse(rounded);
  EXPECT_TRUE(find_excess(tolerance, exact, rounded, 256).has_value());
}

// INT4 has 15 steps across a group, whatever lies beside it. peft saves an adapter in F32.
TEST(Tolerance, OfAPackedWeightIsNoTighterForItsAdapter) {
  constexpr uint64_t kRows = 512;
  constexpr uint64_t kColumns = 3584;
  constexpr uint64_t kRank = 64;
  const std::vector<float> exact = gaussian(kColumns);
  const float step = std::max(std::ranges::max(exact), -std::ranges::min(exact)) / 7.5F;
  std::vector<float> rounded = exact;
  for (float& value : rounded) value = step * std::round(value / step);
  const TensorPtr source = stored_tensor("m.weight", kF32, {kRows, kColumns}, {});
  StoredTensor codes{"m.weight_packed", find_dtype("I32"), {kRows, kColumns / 8}};
  codes.data.size_bytes = kRows * kColumns / 2;
  const uint64_t bytes = codes.data.size_bytes + 2 * kRows * kColumns / 128;
  Weight weight{"m.weight", source, &codes, "INT4", bytes, true, nullptr, 128, true, true};
  weight.adapter_bytes = 4 * kRank * (kRows + kColumns);
  const Tolerance tolerance = Tolerance::of(weight, *source);
  EXPECT_FALSE(find_excess(tolerance, exact, rounded, kColumns).has_value());
  std::fill_n(&rounded[128], 128, 0);
  EXPECT_TRUE(find_excess(tolerance, exact, rounded, kColumns).has_value());
}

// Steps of 100 round the second row to zeros, but only if it has the first row's scale.
TEST(Tolerance, ALargeWeightExcusesZerosOnlyInTheRowsThatShareItsScale) {
  std::vector<float> exact(size_t{64} * 128, 7);
  exact[0] = 700;
  std::vector<float> found = exact;
  std::fill_n(&found[128], 128, 0);
  const TensorPtr source = stored_tensor("m.weight", kF32, {64, 128}, {});
  StoredTensor codes{"m.weight_packed", find_dtype("I32"), {64, 16}};
  codes.data.size_bytes = exact.size() / 2;
  const auto fails_with = [&](uint64_t scale_count) {
    const Weight weight{
        "m.weight", source,  &codes, "INT4", codes.data.size_bytes + 2 * scale_count,
        true,       nullptr, 128};
    return find_excess(Tolerance::of(weight, *source), exact, found, 128).has_value();
  };
  EXPECT_TRUE(fails_with(64));
  EXPECT_FALSE(fails_with(16));
}

// The largest weight, which is in another run, sets a step of 1.
TEST(Tolerance, OneScaleForATensorAllowsHalfOfItsStep) {
  std::vector<float> all(size_t{64} * 128, 1.4F);
  all.back() = 127.5;
  const TensorPtr source =
      literal_tensor(kF32, {64, 128}, float_tensor(kF32, {64, 128}, all).bytes);
  StoredTensor codes{"m.weight", find_dtype("I8"), {64, 128}};
  codes.data.size_bytes = all.size();
  const Weight weight{"m.weight", source,  &codes, "INT8", codes.data.size_bytes + 2,
                      true,       nullptr, 128};
  const Tolerance tolerance = Tolerance::of(weight, *source);
  const auto fails = [&](float value) {
    return find_excess(tolerance, std::span(all).first(128), std::vector(128, value), 128)
        .has_value();
  };
  EXPECT_FALSE(fails(1));
  EXPECT_TRUE(fails(0));
}

TEST(Tolerance, FindsAWrongScaleThatIsWithinTheTypesError) {
  const std::vector<float> weights = gaussian(64 * kKiB);
  const TensorPtr source = literal_floats(weights);
  for (const auto& [type, factor] : {std::pair{&codec_named("Q2_K"), 0.6F},
                                     {&codec_named("Q2_K"), 1.4F},
                                     {&codec_named("Q3_K"), 0.8F},
                                     {&codec_named("Q4_K"), 0.9F}}) {
    const Codec& codec = *type;
    const std::string_view name = codec.name;
    std::vector<uint8_t> blocks(codec.bytes_for(weights.size()));
    codec.encode(weights, blocks);
    std::vector<float> found(weights.size());
    codec.decode(blocks, found);
    EXPECT_FALSE(find_excess(Tolerance::of(codec, *source), weights, found, 1024)) << name;
    for (float& value : found) value *= factor;
    EXPECT_THAT(find_excess(Tolerance::of(codec, *source), weights, found, 1024)
                    .value_or(Excess{})
                    .description,
                HasSubstr("times the source's"))
        << name;
  }
}

}  // namespace
}  // namespace kconv
