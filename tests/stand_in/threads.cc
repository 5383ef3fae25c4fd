// Kernels, a block at a time, with a fiber for each thread.
#include <cuda_pipeline_primitives.h>

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <deque>
#include <random>
#include <span>
#include <vector>

#include "tests/stand_in/controls.h"

// Null unless AddressSanitizer is there, which must be told whenever the stack changes.
// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier): the names are its own
extern "C" [[gnu::weak]] void __sanitizer_start_switch_fiber(void** frames, const void* bottom,
                                                             size_t size_bytes);
extern "C" [[gnu::weak]] void __sanitizer_finish_switch_fiber(void* frames, const void** bottom,
                                                              size_t* size_bytes);
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)

namespace stand_in {
namespace {

namespace context = boost::context;

constexpr unsigned kLanes = 32;
constexpr size_t kStackBytes = size_t{128} * 1024;

struct Stack {
  const void* bottom = nullptr;
  size_t size_bytes = 0;
};

// Goes to a fiber, and returns the stack from which control came back.
Stack switch_to(context::fiber& fiber, Stack stack) {
  void* frames = nullptr;
  if (__sanitizer_start_switch_fiber != nullptr) {
    __sanitizer_start_switch_fiber(&frames, stack.bottom, stack.size_bytes);
  }
  fiber = std::move(fiber).resume();
  if (__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(frames, &stack.bottom, &stack.size_bytes);
  }
  return stack;
}

// Runs one kernel's thread after another, for ever.
class Thread {
 public:
  enum class State : uint8_t { kReady, kAtWarpBarrier, kAtBlockBarrier, kDone };
  struct Copy {
    uint4* to;
    const uint4* from;
  };

  Thread() {
    context::fixedsize_stack allocator(kStackBytes);
    const context::stack_context memory = allocator.allocate();
    own_stack_ = {static_cast<char*>(memory.sp) - memory.size, memory.size};
    own_ = context::fiber(
        std::allocator_arg, context::preallocated(memory.sp, memory.size, memory), allocator,
        [this](context::fiber&& scheduler) { return serve(std::move(scheduler)); });
  }

  void resume() { switch_to(own_, own_stack_); }
  void stop_at(State reason) {
    state = reason;
    scheduler_stack_ = switch_to(scheduler_, scheduler_stack_);
  }

  const std::function<void()>* kernel = nullptr;
  State state = State::kDone;
  unsigned exchanges = 0;
  std::vector<Copy> copies;
  size_t landed_copies = 0;
  std::deque<size_t> group_ends;

 private:
  context::fiber serve(context::fiber&& scheduler) {
    scheduler_ = std::move(scheduler);
    if (__sanitizer_finish_switch_fiber != nullptr) {
      __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack_.bottom,
                                      &scheduler_stack_.size_bytes);
    }
    for (;; stop_at(State::kDone)) {
      exchanges = 0;
      copies.clear();
      landed_copies = 0;
      group_ends.clear();
      (*kernel)();
      insist(landed_copies == copies.size(), "a thread must wait for its copies to shared memory");
    }
  }

  context::fiber own_, scheduler_;
  Stack own_stack_, scheduler_stack_;
};
using State = Thread::State;

class Block {
 public:
  static constexpr unsigned kWarps = 4;

  // Never destroyed, since its fibers never end.
  static Block& the() {
    static auto* const block = new Block;
    return *block;
  }

  void run(const std::function<void()>& kernel, std::minstd_rand& random) {
    for (Thread& thread : threads_) thread.kernel = &kernel;
    do {
      for (Thread& thread : threads_) thread.state = State::kReady;
      in_some_order(kWarps, random, [&](unsigned warp) { run_warp(warp * kLanes, random); });
      insist(are_alike(threads_), "all of a block's threads must reach each of its barriers");
    } while (threads_[0].state != State::kDone);
  }

  Thread& current() { return threads_[threadIdx.x]; }

  // A lane may come to the next exchange before the others have read this one, but no further.
  const std::array<uint64_t, kLanes>& exchange(uint64_t value) {
    std::array<uint64_t, kLanes>& values =
        exchanged_[threadIdx.x / kLanes][current().exchanges++ % 2];
    values[threadIdx.x % kLanes] = value;
    current().stop_at(State::kAtWarpBarrier);
    return values;
  }

 private:
  // `count` is a power of two.
  template <class Visit>
  static void in_some_order(unsigned count, std::minstd_rand& random, const Visit& visit) {
    const auto start = static_cast<unsigned>(random());
    const unsigned step = start >> 8 | 1;
    for (unsigned i = 0; i < count; ++i) visit((start + i * step) & (count - 1));
  }

  static bool are_alike(std::span<const Thread> threads) {
    return std::ranges::all_of(
        threads, [&](const Thread& thread) { return thread.state == threads[0].state; });
  }

  void run_warp(unsigned first, std::minstd_rand& random) {
    do {
      in_some_order(kLanes, random, [&](unsigned lane) {
        threadIdx.x = first + lane;
        current().resume();
      });
      insist(are_alike({&threads_[first], kLanes}),
             "all of a warp's lanes must reach each of its barriers");
    } while (threads_[first].state == State::kAtWarpBarrier);
  }

  std::array<Thread, size_t{kWarps} * kLanes> threads_;
  std::array<std::array<std::array<uint64_t, kLanes>, 2>, kWarps> exchanged_{};
};

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  insist(config.blockDim.x == Block::kWarps * kLanes, "only blocks of four warps are written here");
  const dim3 grid = config.gridDim;
  if (grid.x == 0 || grid.x > INT32_MAX || grid.y == 0 || grid.y > 65535 ||
      config.dynamicSmemBytes > size_t{48} * 1024) {
    return cudaErrorInvalidValue;
  }
  const uint32_t seed = controls().seed * 7919 + static_cast<uint32_t>(++controls().launches);
  return enqueue(config.stream, [grid, seed, shared_bytes = config.dynamicSmemBytes, kernel] {
    std::minstd_rand random(seed);
    std::vector<uint4> shared((shared_bytes + 15) / 16);
    block_memory = shared.data();
    gridDim = grid;
    const uint64_t count = uint64_t{grid.x} * grid.y;
    for (uint64_t i = 0; i < count; ++i) {
      const uint64_t block = seed % 2 == 0 ? i : count - 1 - i;
      blockIdx = dim3(block % grid.x, block / grid.x);
      std::ranges::fill(shared, uint4{~0U, ~0U, ~0U, ~0U});
      Block::the().run(kernel, random);
    }
  });
}

const std::array<uint64_t, 32>& exchange(unsigned mask, uint64_t value) {
  insist(mask == ~0U, "only exchanges among all lanes are written here");
  return Block::the().exchange(value);
}

}  // namespace stand_in

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier): the names are CUDA's
void __syncthreads(stand_in::Site site) {
  if (!stand_in::is_omitted(site)) {
    stand_in::Block::the().current().stop_at(stand_in::State::kAtBlockBarrier);
  }
}

void __syncwarp(stand_in::Site site) {
  if (!stand_in::is_omitted(site)) {
    stand_in::Block::the().current().stop_at(stand_in::State::kAtWarpBarrier);
  }
}

void __pipeline_memcpy_async(uint4* shared, const uint4* global, size_t size_bytes) {
  stand_in::insist(
      size_bytes == 16 &&
          (reinterpret_cast<uintptr_t>(shared) | reinterpret_cast<uintptr_t>(global)) % 16 == 0,
      "a copy to shared memory must be aligned");
  *shared = {~0U, ~0U, ~0U, ~0U};
  stand_in::Block::the().current().copies.push_back({shared, global});
}

void __pipeline_commit() {
  stand_in::Thread& thread = stand_in::Block::the().current();
  thread.group_ends.push_back(thread.copies.size());
}

void __pipeline_wait_prior(size_t pending, stand_in::Site site) {
  if (stand_in::is_omitted(site)) return;
  stand_in::Thread& thread = stand_in::Block::the().current();
  for (; thread.group_ends.size() > pending; thread.group_ends.pop_front()) {
    for (size_t& next = thread.landed_copies; next < thread.group_ends.front(); ++next) {
      *thread.copies[next].to = *thread.copies[next].from;
    }
  }
}
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)
