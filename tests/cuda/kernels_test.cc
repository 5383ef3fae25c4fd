// Each operation of the CUDA backend, against the decoders or the CPU's backend.
#include "convert/graph/leaves.h"
#include "runtime/cpu/cpu_backend.h"
#include "runtime/cuda/device_choice.h"
#include "tests/support/problems.h"
#include "tests/support/products.h"

namespace kconv {
namespace {

using Kernels = GpuTest;

void for_each_type(const std::function<void(const Codec&)>& check) {
  for (const Codec& codec : kCodecs) {
    SCOPED_TRACE(codec.name);
    if (codec.decode != nullptr) check(codec);
  }
}

struct RandomMatrix {
  RandomMatrix(Backend& backend, const Codec& codec, size_t rows, size_t width)
      : values(rows * width) {
    const std::vector<uint8_t> blocks = random_blocks(codec, values.size());
    codec.decode(blocks, values);
    weight = backend.load("", literal_tensor(codec, {rows, width}, std::string(text_of(blocks))));
  }

  std::vector<float> values;
  WeightPtr weight;
};

// Rows of one block, and of more than two stages. Rows that start at every skew follow each other.
void check_products(bool is_exact, size_t tokens, double tolerance) {
  const std::unique_ptr<Backend> gpu = make_cuda_backend({.is_exact = is_exact});
  for_each_type([&](const Codec& codec) {
    for (const auto& [rows, width] :
         {std::pair<size_t, size_t>{17, codec.block_weights}, {5, 4096 + codec.block_weights}}) {
      const RandomMatrix matrix(*gpu, codec, rows, width);
      std::vector<float> inputs = gaussian(tokens * width, 2);
      const Activations in = gpu->allocate(tokens, width);
      gpu->copy(placed(*gpu, width, inputs), in);
      const Activations out = random_values(*gpu, tokens, rows, 3);
      gpu->multiply(*matrix.weight, in, out);
      if (!is_exact && tokens == 2 && codec.has_blocks()) inputs = RoundedInputs(inputs).values;
      expect_products(inputs, matrix.values, width, downloaded(*gpu, out), rows, tolerance);
    }
  });
}

TEST_F(Kernels, MultiplyEveryTypeByVectors) { check_products(true, 2, 1e-6); }
TEST_F(Kernels, MultiplyEveryTypeByRoundedVectors) { check_products(false, 2, 1e-6); }
TEST_F(Kernels, MultiplyEveryTypeByABatch) { check_products(true, 9, 1e-6); }
TEST_F(Kernels, MultiplyEveryTypeByABatchInTf32) { check_products(false, 9, 2e-3); }

TEST_F(Kernels, LookUpWhatTheDecodersGive) {
  const std::unique_ptr<Backend> gpu = make_cuda_backend({});
  for_each_type([&](const Codec& codec) {
    const size_t width = 512 + codec.block_weights;
    const RandomMatrix table(*gpu, codec, 7, width);
    const std::vector<Token> rows{6, 0, 3, 3, 1};
    const Activations out = random_values(*gpu, rows.size(), width, 1);
    gpu->look_up(*table.weight, rows, out);
    const std::vector<float> found = downloaded(*gpu, out);
    for (size_t i = 0; i < found.size(); ++i) {
      ASSERT_EQ(found[i], table.values[rows[i / width] * width + i % width]) << i;
    }
  });
}

TEST_F(Kernels, SolveEveryProblemAsTheCpuDoes) {
  for (const auto& [name, solve] : backend_problems()) {
    const std::vector<float> expected = solve(*make_cpu_backend({}));
    const std::vector<float> found = solve(*make_cuda_backend({}));
    EXPECT_LT(largest_difference(found, expected), 2e-5) << name;
    EXPECT_LT(largest_difference(solve(*make_cuda_backend({}, kCrampedGpu)), expected), 2e-5)
        << name;
  }
}

TEST_F(Kernels, RoundCachesAsTheCpuDoes) {
  const Problem solve = backend_problems().at("grouped attention");
  for (const auto& [keys, values] : {std::pair(&kF16, &kQ8_0), {&kBF16, &kF16}, {&kQ8_0, &kBF16}}) {
    const BackendOptions options{.key_type = keys, .value_type = values};
    EXPECT_LT(
        largest_difference(solve(*make_cuda_backend(options)), solve(*make_cpu_backend(options))),
        2e-5)
        << keys->name;
  }
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [] { make_cuda_backend({.value_type = &kQ4_0}); }),
              HasSubstr("--cache-type-v: a GPU has no Q4_0 cache"));
}

TEST_F(Kernels, ReportTheFirstPlaceThatIsNotFinite) {
  const std::unique_ptr<Backend> gpu = make_cuda_backend({.is_exact = false, .key_type = &kF16});
  const auto with = [&](float value) {
    std::vector<float> values = gaussian(64);
    values[45] = value;
    return placed(*gpu, 32, values);
  };
  const auto fault = [&] {
    const Fault found = gpu->take_fault().value_or(Fault{99, false});
    return std::pair(found.place, found.overflows_cache);
  };
  gpu->check_finite(with(1), 0);
  gpu->check_finite(with(NAN), 7);
  gpu->check_finite(with(INFINITY), 5);
  EXPECT_EQ(fault(), std::pair(5U, false));
  EXPECT_FALSE(gpu->take_fault());

  const CachePtr cache = gpu->make_cache(CacheKind::kKeys, 2, 1, 32);
  for (const float value : {1e5F, NAN}) {
    gpu->remember(with(value), 0, *cache);
    gpu->check_finite(with(1), UINT32_MAX);
    EXPECT_EQ(fault(), std::pair(UINT32_MAX, value == 1e5F));
  }

  const RandomMatrix matrix(*gpu, kQ4_0, 3, 32);
  const Activations out = gpu->allocate(2, 3);
  for (const float value : {INFINITY, NAN}) {
    gpu->multiply(*matrix.weight, with(value), out);
    gpu->check_finite(out, 1);
    EXPECT_EQ(fault(), std::pair(1U, false));
  }
}

TEST_F(Kernels, PassTheCheckThatChoosesADevice) {
  for (const BackendOptions& options :
       {BackendOptions{}, {.is_exact = false, .key_type = &kQ8_0}}) {
    const ChosenDevice chosen = choose_device(DeviceKind::kAuto, options, {});
    EXPECT_EQ(chosen.backend->name(), "cuda") << chosen.note;
    EXPECT_THAT(chosen.note, HasSubstr("agrees with the CPU"));
  }
}

}  // namespace
}  // namespace kconv
