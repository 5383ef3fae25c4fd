// What only the stand-in can show of the CUDA backend: its waits, its failures and its traffic.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "convert/graph/leaves.h"
#include "runtime/cpu/cpu_backend.h"
#include "runtime/cuda/device_choice.h"
#include "runtime/eval/bundled_text.h"
#include "runtime/eval/scores.h"
#include "runtime/sequence.h"
#include "tests/stand_in/controls.h"
#include "tests/support/commands.h"
#include "tests/support/problems.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

using stand_in::controls;

class StandIn : public CommandTest<StoreTest> {
 protected:
  ~StandIn() override {
    EXPECT_EQ(controls().held_bytes, 0);
    controls() = {};
  }

  // It ends with a copy under way.
  static bool solves(Problem solve, uint32_t schedule) {
    controls().seed = schedule;
    controls().hurries_other_streams = schedule % 2 == 1;
    const std::unique_ptr<Backend> gpu = make_cuda_backend({.threads = 1}, kCrampedGpu);
    const bool is_right =
        largest_difference(solve(*gpu), solve(*make_cpu_backend({.threads = 1}))) < 2e-5;
    random_values(*gpu, 1, 1, 1);
    return is_right;
  }

  // In a process of its own, since it may crash.
  static bool solves_without(const std::string& wait, Problem solve, uint32_t schedule) {
    const pid_t child = ::fork();
    if (child == 0) {
      const rlimit no_core{};
      ::setrlimit(RLIMIT_CORE, &no_core);
      ::close(STDERR_FILENO);
      controls().omitted_wait = wait;
      ::_exit(solves(solve, schedule) ? 0 : 1);
    }
    int status = 0;
    ::waitpid(child, &status, 0);
    return status == 0;
  }

  // What feeding one more token adds to a count.
  static uint64_t rise_of(const uint64_t& count, Sequence& sequence) {
    const uint64_t before = count;
    sequence.feed(std::array<Token, 1>{1});
    return count - before;
  }
};

TEST_F(StandIn, EveryBarrierAndWaitIsNeeded) {
  constexpr uint32_t kSchedules = 2;
  std::map<std::string, std::vector<Problem>> users;
  controls().lists_waits = true;
  for (const auto& [name, solve] : backend_problems()) {
    for (uint32_t schedule = 0; schedule < kSchedules; ++schedule) {
      ASSERT_TRUE(solves(solve, schedule)) << name;
    }
    for (const std::string& wait : std::exchange(controls().waits, {})) {
      users[wait].push_back(solve);
    }
  }
  controls().lists_waits = false;
  ASSERT_TRUE(solves_without("nothing", backend_problems().at("experts"), 1));
  EXPECT_GE(users.size(), 17);
  for (const auto& [wait, problems] : users) {
    bool is_missed = false;
    for (size_t i = 0; i < kSchedules * problems.size() && !is_missed; ++i) {
      is_missed = !solves_without(wait, problems[i / kSchedules], i % kSchedules);
    }
    EXPECT_TRUE(is_missed) << wait;
  }
}

TEST_F(StandIn, EveryCallIsChecked) {
  const auto work = [] {
    const std::unique_ptr<Backend> gpu =
        make_cuda_backend({.threads = 1}, {.weight_bytes = 100, .transfer_bytes = 64});
    const WeightPtr weight = gpu->load("", literal_tensor(kF32, {2, 12}, std::string(96, 0)));
    const Activations values = random_values(*gpu, 9, 12, 1);
    const Activations out = gpu->allocate(9, 2);
    gpu->multiply(*weight, values, out);
    gpu->multiply(*gpu->load("", literal_tensor(kF32, {2, 12}, std::string(96, 0))),
                  values.rows(0, 1), out.rows(0, 1));
    gpu->take_fault();
    return controls().calls;
  };
  const uint64_t calls = work();
  ASSERT_GT(calls, 100);
  for (uint64_t call = 0; call < calls; ++call) {
    controls() = {.failing_call = call};
    EXPECT_THAT(failure_of(ErrorKind::kResource, work),
                testing::MatchesRegex("cuda: [^;]*; .*--device cpu"))
        << call;
    ASSERT_EQ(controls().held_bytes, 0) << call;
  }
}

TEST_F(StandIn, SaysWhatToLowerWhenMemoryRunsOut) {
  controls().memory_bytes = kMiB;
  const LoadedModel loaded(system_files(), data_path("kimi-k2"));
  const std::unique_ptr<Backend> gpu = make_cuda_backend({});
  EXPECT_THAT(failure_of(ErrorKind::kResource, [&] { Sequence(loaded, *gpu, 4096); }),
              HasSubstr("lower --gpu-memory or --ctx-size"));
}

TEST_F(StandIn, WeightsLeaveRoomForALongContext) {
  const LoadedModel loaded(system_files(), data_path("kimi-k2"));
  for (const std::optional<uint64_t> weight_bytes : {std::optional<uint64_t>(), {kGiB}}) {
    // The cache takes 7.9 MB, and a token's weights more than the rest.
    controls().memory_bytes = 10 * kMiB;
    const std::unique_ptr<Backend> gpu = make_cuda_backend({}, {.weight_bytes = weight_bytes});
    EXPECT_EQ(Sequence(loaded, *gpu, 4096).feed(std::array<Token, 1>{1}).size(), 768);
  }
}

TEST_F(StandIn, ALayersPiecesStayForAllItsSlices) {
  const std::unique_ptr<Backend> gpu =
      make_cuda_backend({}, {.weight_bytes = 5 * kKiB, .resident_layers = 0});
  std::vector<WeightPtr> weights;
  for (size_t i = 0; i < 8; ++i) {
    weights.push_back(gpu->load(fmt::format("blk.{}.weight", i / 4),
                                literal_tensor(kF32, {1, 256}, std::string(kKiB, 0))));
  }
  const Activations values = random_values(*gpu, 1, 257, 1);
  const uint64_t before = controls().uploaded_bytes;
  for (const size_t layer : {0, 1}) {
    for (size_t step = 0; step < 12; ++step) {
      gpu->multiply(*weights[4 * layer + step % 4], values.part(0, 256), values.part(256, 1));
    }
  }
  EXPECT_EQ(controls().uploaded_bytes - before, 8 * kKiB);
}

TEST_F(StandIn, TheHostWaitsOnlyForRoutesAndLogits) {
  const LoadedModel loaded(system_files(), data_path("kimi-k2"));
  const std::unique_ptr<Backend> gpu = make_cuda_backend({});
  Sequence sequence(loaded, *gpu, 2);
  // Two of the three layers have experts. Logits come with a check for faults.
  EXPECT_EQ(rise_of(controls().host_waits, sequence), 2 + 2);
}

TEST_F(StandIn, WeightsStayWithinTheirMemoryAndAreNotSentTwice) {
  extract(k3_, path("store"));
  const LoadedModel loaded(system_files(), path("store"));
  // The first token's bytes and the second's, which is the same token at the same position.
  const auto traffic = [&](const GpuOptions& options) {
    controls() = {};
    const std::unique_ptr<Backend> gpu = make_cuda_backend({}, options);
    Sequence sequence(loaded, *gpu, 1);
    const uint64_t first = rise_of(controls().uploaded_bytes, sequence);
    sequence.reset();
    const uint64_t second = rise_of(controls().uploaded_bytes, sequence);
    const uint64_t padding = 32 * kKiB;
    EXPECT_LT(controls().peak_bytes,
              options.weight_bytes.value_or(first) + gpu->usage().peak_bytes + padding);
    return std::pair(first, second);
  };
  const auto [all, again] = traffic({});
  EXPECT_LT(again, all / 100);
  for (const size_t layers : {SIZE_MAX, size_t{1}}) {
    const uint64_t streamed =
        traffic({.weight_bytes = all / 2, .resident_layers = layers, .transfer_bytes = 4 * kKiB})
            .second;
    EXPECT_GT(streamed, all * 2 / 5);
    EXPECT_LT(streamed, all * 3 / 4);
  }
}

TEST_F(StandIn, BatchesFitTheDevice) {
  const LoadedModel loaded(system_files(), k3_);
  const Chunks chunks = cut_into_chunks(Tokenizer(loaded.vocabulary(), k3_), kBundledText, 64, 20);
  const auto chunks_per_batch = [&](uint64_t memory_bytes) {
    controls().memory_bytes = memory_bytes;
    const std::unique_ptr<Backend> gpu = make_cuda_backend({.is_streamed = true});
    MemoryPlan plan(chunks);
    plan.measure(Engine(loaded, *gpu), false);
    return plan.chunks_per_batch({.bytes = 1024 * kGiB});
  };
  EXPECT_EQ(chunks_per_batch(kGiB), 20);
  EXPECT_LT(chunks_per_batch(4 * kMiB), 10);
}

TEST_F(StandIn, AutoTakesTheCpuAndSaysWhy) {
  const auto reason = [](const BackendOptions& options = {}) {
    const ChosenDevice chosen = choose_device(DeviceKind::kAuto, options, {});
    EXPECT_EQ(chosen.backend->name(), "cpu");
    return chosen.note;
  };
  EXPECT_THAT(reason({.key_type = &kQ4_0}),
              HasSubstr("using the CPU (--cache-type-k: a GPU has no Q4_0 cache)"));
  controls().lists_waits = true;
  choose_device(DeviceKind::kCuda, {}, {});
  controls().omitted_wait = *controls().waits.lower_bound("threads.cuh");
  EXPECT_THAT(reason(), HasSubstr("disagree on a small problem"));
  controls() = {.compute_capability = 7};
  EXPECT_THAT(reason(), HasSubstr("compute capability 7.0"));
  controls() = {.has_driver = false};
  EXPECT_EQ(reason(), "");
  EXPECT_THAT(failure_of(ErrorKind::kResource, [] { choose_device(DeviceKind::kCuda, {}, {}); }),
              HasSubstr("no NVIDIA driver"));
}

TEST_F(StandIn, CommandsRunOnTheGpu) {
  copy_of("kimi-k3", "k3");
  const std::string words = " -m k3 -p Hello -n 3 --exact --json --gpu-memory 100K -ngl 1";
  const Outcome automatic = succeeds("krun_stand_in" + words);
  EXPECT_THAT(automatic.err, HasSubstr("using a stand-in"));
  EXPECT_EQ(automatic.json()["text"].text(),
            succeeds("krun --device cpu" + words).json()["text"].text());
  EXPECT_EQ(succeeds("krun_stand_in bench -m k3 -p 0 -n 1 -r 1 --json").json()["device"].text(),
            "cuda");

  succeeds("krun perplexity -m k3 -c 4 --chunks 1 --device cpu --save-base base");
  const Outcome compared =
      succeeds("krun_stand_in compare -m k3 --base base --device cuda --max-kl 1e-6");
  EXPECT_THAT(compared.out, HasSubstr("5 of 5"));
}

}  // namespace
}  // namespace kconv
