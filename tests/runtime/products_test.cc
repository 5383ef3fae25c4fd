// The CPU's matrix products against sums in double precision of what the decoders give.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cmath>

#include "runtime/cpu/block_products.h"
#include "runtime/cpu/kernels.h"
#include "tests/support/products.h"
#include "tests/support/targets.h"

namespace kconv {
namespace {

// Block products are also built for one target that nothing else is.
void on_every_block_target(const std::function<void()>& check) {
  const bool has_byte_dot = (hwy::SupportedTargets() & HWY_AVX3_DL) != 0;
  on_every_target(check);
  if (has_byte_dot) check();
}

constexpr float kUntouched = 123;

void check_block_product(const Codec& codec, Bytes blocks, size_t width,
                         std::span<const float> exact) {
  const BlockProduct product = find_block_product(codec);
  if (product == nullptr) return;
  const size_t rows = blocks.size() / codec.bytes_for(width);
  const size_t count = exact.size() / width;
  std::vector<float> weights(rows * width);
  codec.decode(blocks, weights);
  const RoundedInputs inputs(exact);
  const StoredRows stored{codec, blocks.data(), rows, width, blocks.data() + blocks.size()};
  std::vector<float> out(count * (rows + 1), kUntouched);
  product(inputs.runs.data(), count, stored, {out.data(), rows + 1});
  expect_products(inputs.values, weights, width, out, rows + 1);
  EXPECT_EQ(std::ranges::count(out, kUntouched), count);

  std::vector<float> alone(rows);
  product(inputs.runs.data(), 1, stored, {alone.data(), 0});
  EXPECT_TRUE(std::equal(alone.begin(), alone.end(), out.begin()));
}

TEST(BlockProducts, ExistForEveryBlockType) {
  if ((hwy::SupportedTargets() & HWY_AVX2) == 0) GTEST_SKIP() << "this CPU has no block products";
  for (const Codec& codec : kCodecs) {
    EXPECT_EQ(find_block_product(codec) != nullptr, codec.has_blocks()) << codec.name;
  }
}

TEST(BlockProducts, MatchTheDecodersOnRaggedShapes) {
  for (const Codec& codec : kCodecs) {
    if (!codec.has_blocks()) continue;
    SCOPED_TRACE(codec.name);
    for (const auto& [rows, width] :
         {std::pair<size_t, size_t>{37, 512 + codec.block_weights}, {3, codec.block_weights}}) {
      const std::vector<uint8_t> blocks = random_blocks(codec, rows * width);
      const std::vector<float> inputs = gaussian(9 * width);
      on_every_block_target(
          [&, columns = width] { check_block_product(codec, blocks, columns, inputs); });
    }
  }
}

TEST(BlockProducts, DoNotOverflowOnTheLargestCodesAndInputs) {
  std::vector<float> inputs(512, 1);
  std::fill_n(inputs.begin(), 256, -1);
  for (const Codec& codec : kCodecs) {
    if (!codec.has_blocks()) continue;
    SCOPED_TRACE(codec.name);
    const std::vector<uint8_t> blocks = random_blocks(codec, size_t{16} * 256, 0x3B);
    on_every_block_target([&] { check_block_product(codec, blocks, 256, inputs); });
  }
}

TEST(BlockProducts, RoundInputsToTheNearestOf255Levels) {
  std::vector<float> exact = gaussian(96);
  std::fill_n(exact.begin(), 32, 0);
  exact[40] = -50;
  on_every_block_target([&] {
    const RoundedInputs rounded(exact);
    EXPECT_EQ(rounded.runs[0].sum, 0);
    EXPECT_EQ(rounded.runs[1].codes[8], -127);
    for (size_t i = 0; i < exact.size(); ++i) {
      EXPECT_NEAR(rounded.values[i], exact[i], 0.5001 * rounded.runs[i / 32].scale);
    }
  });
}

TEST(BlockProducts, PassOnInputsThatAreNotFinite) {
  for (const float fault : {NAN, INFINITY}) {
    std::vector<float> exact = gaussian(32);
    exact[21] = fault;
    on_every_block_target([&] { EXPECT_TRUE(std::isnan(RoundedInputs(exact).runs[0].sum)); });
  }
}

TEST(FloatProducts, MatchOnRaggedShapesWhateverTheBatch) {
  for (const auto& [rows, width] : {std::pair<size_t, size_t>{83, 301}, {1, 3}}) {
    const std::vector<float> weights = gaussian(rows * width, 1);
    const std::vector<float> inputs = gaussian(9 * width, 2);
    on_every_target([&, count = rows, columns = width] {
      std::vector<float> out(9 * (count + 1), kUntouched);
      multiply_rows({inputs.data(), 9, columns}, {weights.data(), count, columns}, columns,
                    {out.data(), count + 1});
      expect_products(inputs, weights, columns, out, count + 1);
      EXPECT_EQ(std::ranges::count(out, kUntouched), 9);
      std::vector<float> alone(count);
      multiply_rows({inputs.data(), 1, columns}, {weights.data(), count, columns}, columns,
                    {alone.data(), 0});
      EXPECT_TRUE(std::equal(alone.begin(), alone.end(), out.begin()));
    });
  }
}

TEST(FloatProducts, ReadStoredFloatsAtAnyAddress) {
  constexpr size_t kRows = 7;
  constexpr size_t kWidth = 45;
  const std::vector<float> inputs = gaussian(2 * kWidth, 2);
  for (const Codec* codec : {&kF32, &kF16, &kBF16}) {
    std::vector<float> weights = gaussian(kRows * kWidth);
    std::vector<uint8_t> stored(codec->bytes_for(weights.size()) + 1);
    codec->encode(weights, std::span(stored).subspan(1));
    codec->decode(std::span(stored).subspan(1), weights);
    on_every_target([&] {
      std::vector<float> out(2 * kRows);
      dot_rows({inputs.data(), 2, kWidth}, {*codec, &stored[1], kRows, kWidth},
               {out.data(), kRows});
      expect_products(inputs, weights, kWidth, out, kRows);
    });
  }
}

TEST(Softmax, SumsAVocabularyAccurately) {
  const std::vector<float> logits = gaussian(163'841, 1, 4);
  double total = 0;
  for (const float logit : logits) total += std::exp(double{logit});
  on_every_target([&] {
    std::vector<float> shares = logits;
    EXPECT_NEAR(softmax(shares, 1), std::log(total), 2e-6);
    EXPECT_NEAR(shares.back() * total / std::exp(logits.back()), 1, 1e-5);
  });
}

}  // namespace
}  // namespace kconv
