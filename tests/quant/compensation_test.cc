// Compensated rounding, judged by the error in the outputs, which is computed here in doubles.
#include "quant/compensation.h"

#include <cmath>

#include "quant/distortion.h"
#include "tests/support/files.h"
#include "tests/support/targets.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

constexpr size_t kColumns = 512;
constexpr size_t kTokens = 8192;
constexpr size_t kRows = 19;

// Each input is mostly a copy of the one 37 columns before it, so errors must cross blocks.
class Inputs {
 public:
  Inputs() : values_(gaussian(kTokens * kColumns, 5, 1)) {
    for (size_t i = 0; i < values_.size(); ++i) {
      if (i % kColumns >= 37) values_[i] = 0.95F * values_[i - 37] + 0.3F * values_[i];
    }
    sums = sums_in_batches(kTokens);
    for (size_t i = 0; i < kColumns; ++i) {
      importance.push_back(sums[triangle_place(i, i)] / kTokens);
    }
  }

  std::vector<float> sums_in_batches(size_t batch, size_t tokens = kTokens) const {
    std::vector<float> triangle(triangle_floats(kColumns));
    for (size_t first = 0; first < tokens; first += batch) {
      for (size_t panel = 0; panel < kColumns; panel += kPanelColumns) {
        add_to_panel(&values_[first * kColumns], kColumns, std::min(batch, tokens - first), panel,
                     triangle.data());
      }
    }
    return triangle;
  }

  double product(size_t a, size_t b) const {
    double sum = 0;
    for (size_t at = 0; at < values_.size(); at += kColumns) {
      sum += double{values_[at + a]} * values_[at + b];
    }
    return sum;
  }

  // The mean square over some of the tokens, summed over the rows.
  double output_error(std::span<const float> exact, std::span<const float> found) const {
    constexpr size_t kJudged = 128;
    double sum = 0;
    for (size_t row = 0; row < exact.size(); row += kColumns) {
      for (size_t token = 0; token < kJudged; ++token) {
        double miss = 0;
        for (size_t i = 0; i < kColumns; ++i) {
          miss += (double{exact[row + i]} - found[row + i]) * values_[token * kColumns + i];
        }
        sum += miss * miss;
      }
    }
    return sum / kJudged;
  }

  std::vector<float> sums;
  std::vector<float> importance;

 private:
  std::vector<float> values_;
};

class Compensating : public testing::Test {
 protected:
  static std::vector<Codec> types() {
    std::vector<Codec> all;
    std::ranges::copy_if(kCodecs, std::back_inserter(all), &Codec::compensates);
    return all;
  }

  std::vector<uint8_t> encoded(const Codec& codec, std::span<const float> weights,
                               const Compensation* compensation) const {
    std::vector<uint8_t> blocks(codec.bytes_for(weights.size()));
    codec.encoder({weights, inputs_.importance, compensation}, blocks);
    return blocks;
  }

  static std::vector<float> decoded(const Codec& codec, Bytes blocks) {
    std::vector<float> values(blocks.size() / codec.block_bytes * codec.block_weights);
    codec.decode(blocks, values);
    return values;
  }

  Compensation factored() const { return factor_covariance(inputs_.sums, kColumns, kTokens, 0); }

  const Inputs inputs_;
  const std::vector<float> weights_ = gaussian(kRows * kColumns);
};

TEST_F(Compensating, SumsAreProductsHoweverTokensAreBatched) {
  for (const auto& [a, b] : {std::pair(0, 0), {3, 40}, {31, 32}, {0, 511}, {474, 511}}) {
    EXPECT_NEAR(inputs_.sums[triangle_place(a, b)], inputs_.product(a, b), 0.1) << a << " " << b;
  }
  const std::vector<float> expected = inputs_.sums_in_batches(50, 50);
  on_every_target([&] { EXPECT_TRUE(inputs_.sums_in_batches(7, 50) == expected); });
}

TEST_F(Compensating, HalvesTheErrorInTheOutputsAndKnowsWhatIsLeft) {
  const Compensation compensation = factored();
  ASSERT_EQ(compensation.state, Compensation::State::kFactored);
  ASSERT_EQ(types().size(), 18);
  for (const Codec& codec : types()) {
    std::vector<uint8_t> blocks = encoded(codec, weights_, nullptr);
    const double plain = inputs_.output_error(weights_, decoded(codec, blocks));
    const Distortion said =
        encode_and_measure({weights_, inputs_.importance, &compensation}, codec, blocks);
    const double left = inputs_.output_error(weights_, decoded(codec, blocks));
    EXPECT_LT(left, plain / 2) << codec.name;
    // Damping counts against errors that do cancel.
    EXPECT_THAT(said.weighted_error / left, AllOf(testing::Gt(0.9), testing::Lt(1.8)))
        << codec.name;
  }
}

TEST_F(Compensating, GivesTheSameBytesOnEveryTargetAndInAnyBatches) {
  const Compensation usual = factored();
  std::vector<std::vector<uint8_t>> expected;
  for (const Codec& codec : types()) expected.push_back(encoded(codec, weights_, &usual));
  on_every_target([&] {
    const Compensation compensation = factored();
    EXPECT_TRUE(compensation.shares == usual.shares);
    for (size_t i = 0; const Codec& codec : types()) {
      const std::span<const float> all = weights_;
      std::vector<uint8_t> blocks = encoded(codec, all.first(2 * kColumns), &compensation);
      std::ranges::copy(encoded(codec, all.subspan(2 * kColumns), &compensation),
                        std::back_inserter(blocks));
      EXPECT_TRUE(blocks == expected[i++]) << codec.name;
    }
  });
}

TEST_F(Compensating, KeepsAwkwardRowsFinite) {
  const Compensation compensation = factored();
  for (const Codec& codec : types()) {
    std::vector<float> weights = gaussian(4 * kColumns);
    for (size_t i = 0; i < kColumns; ++i) {
      weights[i] = 0;
      weights[kColumns + i] = std::copysign(codec.limit, weights[kColumns + i]);
      weights[2 * kColumns + i] *= 1e-38F;
    }
    weights[3 * kColumns] = codec.limit;
    const std::vector<float> back = decoded(codec, encoded(codec, weights, &compensation));
    EXPECT_TRUE(std::ranges::all_of(back, [](float v) { return std::isfinite(v); })) << codec.name;
    EXPECT_EQ(
        largest_difference(std::span(weights).first(kColumns), std::span(back).first(kColumns)), 0)
        << codec.name;
  }
}

TEST_F(Compensating, DampsAndThenDropsWhatIsNoCovariance) {
  using enum Compensation::State;
  const auto with_correlation = [&](float value) {
    std::vector<float> sums(triangle_floats(64));
    for (size_t i = 0; i < 64; ++i) sums[triangle_place(i, i)] = 1e6;
    sums[triangle_place(3, 40)] = 1e6F * value;
    return factor_covariance(sums, 64, 1e6, 0).state;
  };
  EXPECT_EQ(with_correlation(1), kFactored);
  EXPECT_EQ(with_correlation(1.15F), kDamped);
  EXPECT_EQ(with_correlation(50), kDropped);
  EXPECT_EQ(with_correlation(NAN), kDropped);
  EXPECT_EQ(factor_covariance(std::vector<float>(triangle_floats(64)), 64, 9, 0).state, kEmpty);
  EXPECT_EQ(factor_covariance(inputs_.sums_in_batches(1, 1), kColumns, 1, 0).state, kFactored);
}

}  // namespace
}  // namespace kconv
