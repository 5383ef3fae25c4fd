#include "runtime/eval/memory_plan.h"

#include "quant/error.h"

namespace kconv {
namespace {

// Code not yet run, stacks, and what the allocator holds back.
constexpr uint64_t kMarginBytes = 24 * kMiB;
// A token's entries in its experts' lists, and its score.
constexpr uint64_t kListBytes = 512;

template <class Step>
uint64_t peak_of(Backend& backend, const Step& step) {
  const uint64_t before = backend.usage().held_bytes;
  step();
  return backend.usage().peak_bytes - before;
}

}  // namespace

void MemoryPlan::measure(const Engine& engine, bool makes_logits) {
  Backend& backend = engine.backend();
  const Network& network = engine.network();
  const Activations state = backend.allocate(1, network.state_width());
  state_bytes_ += kF32.bytes_for(state.width);
  engine.embed(chunks_.some(0).first(1), 0, state);
  for (size_t layer = 0; layer < network.layer_count(); ++layer) {
    Past past;
    const uint64_t past_bytes =
        peak_of(backend, [&] { past = network.make_past(layer, chunks_.length); });
    const uint64_t attention = peak_of(backend, [&] { engine.attend(layer, past, 0, state); });
    const uint64_t feeding = peak_of(backend, [&] { engine.feed_forward(layer, state); });
    step_bytes_ = std::max(step_bytes_, past_bytes + std::min(kSliceTokens, chunks_.length) *
                                                         std::max(attention, feeding));
    if (network.has_experts(layer)) expert_bytes_ = std::max(expert_bytes_, feeding);
  }
  engine.check();
  if (makes_logits) {
    const size_t rows = std::min(logit_rows(network.vocabulary_size()), chunks_.length);
    step_bytes_ = std::max(step_bytes_, rows * peak_of(backend, [&] { network.logits(state); }));
    fixed_bytes_ += kF32.bytes_for((rows + 1) * network.vocabulary_size());
  }
  const BackendUsage usage = backend.usage();
  working_bytes_ = std::max(working_bytes_, usage.working_bytes);
  if (usage.room_bytes) {
    device_bytes_ = *usage.room_bytes - std::min(*usage.room_bytes, usage.held_bytes);
  }
  if (const ExpertCache* cache = engine.loaded().experts()) {
    fixed_bytes_ += cache->capacity_bytes() - cache->statistics().held_bytes;
  }
}

void MemoryPlan::measure_sequence(const Engine& engine, size_t context) {
  uint64_t bytes = kF32.bytes_for(context * engine.network().state_width());
  for (size_t layer = 0; layer < engine.network().layer_count(); ++layer) {
    bytes += peak_of(engine.backend(), [&] { engine.network().make_past(layer, context); });
  }
  sequence_bytes_ = std::max(sequence_bytes_, bytes);
}

void MemoryPlan::add_probes(const Engine& engine) {
  const size_t width = engine.network().vocabulary_size();
  // Noise is as large as a step's outputs, on the host and in the backend. Logits are held thrice.
  const uint64_t in_backend = step_bytes_ + chunks_.length * (2 * state_bytes_ + expert_bytes_);
  if (device_bytes_) *device_bytes_ -= std::min(*device_bytes_, in_backend);
  fixed_bytes_ += step_bytes_ + (device_bytes_ ? 0 : in_backend) + chunks_.length * kListBytes +
                  2 * kF32.bytes_for(std::min(logit_rows(width), chunks_.length) * width);
}

size_t MemoryPlan::most_chunks(const MemoryLimit& limit) const {
  // What one step frees may stay with the allocator while the next one runs.
  const uint64_t step_bytes = step_bytes_ * 3 / 2;
  const uint64_t token_bytes = state_bytes_ + expert_bytes_;
  const auto on_host = [&](uint64_t bytes) { return device_bytes_ ? 0 : bytes; };
  const uint64_t fixed =
      peak_resident_bytes() + kMarginBytes + fixed_bytes_ + working_bytes_ + on_host(step_bytes);
  const uint64_t chunk_bytes = chunks_.length * (on_host(token_bytes) + kListBytes);
  const uint64_t least = fixed + std::max(chunk_bytes, on_host(sequence_bytes_));
  if (limit.bytes < least && limit.is_firm) {
    // A higher limit also raises its shares, which take up to a quarter of it.
    fail_usage(
        "--max-memory: {} bytes have no room for a chunk of {} tokens; raise it to {}MiB, or lower "
        "--ctx-size",
        limit.bytes, chunks_.length, divide_up(least + (least - limit.bytes) / 3 + 2 * kMiB, kMiB));
  }
  size_t most = limit.bytes < least ? 1 : (limit.bytes - fixed) / chunk_bytes;
  if (device_bytes_) {
    const uint64_t room = *device_bytes_ - std::min(*device_bytes_, step_bytes);
    most = std::clamp<size_t>(room / (chunks_.length * token_bytes), 1, most);
  }
  return most;
}

size_t MemoryPlan::chunks_per_batch(const MemoryLimit& limit) const {
  return divide_up(chunks_.count(), divide_up(chunks_.count(), most_chunks(limit)));
}

}  // namespace kconv
