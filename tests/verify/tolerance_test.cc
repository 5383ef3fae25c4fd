#include "verify/tolerance.h"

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

}  // namespace
}  // namespace kconv
