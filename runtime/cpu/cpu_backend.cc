#include "runtime/cpu/cpu_backend.h"

#include <new>
#include <utility>

#include "runtime/cpu/attention.h"
#include "runtime/cpu/cpu_cache.h"
#include "runtime/cpu/cpu_experts.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/recurrence.h"
#include "runtime/cpu/rotation.h"

namespace kconv {
namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const BackendOptions& options)
      : options_(options), workers_(options.threads), multiplier_(workers_, options.is_exact) {}

  WeightPtr load(std::string name, TensorPtr tensor) override {
    const uint64_t bytes = kF32.bytes_for(element_count(tensor->shape()));
    auto weight = std::make_unique<CpuWeight>(std::move(name), std::move(tensor),
                                              options_.is_streamed ? nullptr : &mapped_);
    if (weight->tensor().shape().size() == 1) {
      weight->keep();
    } else if (weight->has_scattered_rows() &&
               (!options_.is_streamed || bytes <= options_.kept_bytes)) {
      options_.kept_bytes -= std::min(bytes, options_.kept_bytes);
      weight->keep();
    }
    return weight;
  }

  Activations allocate(size_t tokens, size_t width) override {
    std::shared_ptr<void> memory = hold(kF32.bytes_for(tokens * width));
    return {{static_cast<float*>(memory.get()), tokens, width, width}, std::move(memory)};
  }

  CachePtr make_cache(CacheKind kind, size_t tokens, size_t heads, size_t width) override {
    const Codec& codec = options_.cache_codec(kind, width);
    attention_bytes_ = std::max(attention_bytes_, attention_working_bytes(tokens, width));
    return std::make_unique<CpuCache>(codec, tokens, heads, width,
                                      hold(codec.bytes_for(tokens * heads * width)));
  }

  void remember(View from, size_t position, DeviceCache& cache) override {
    for_each_vector(from, [&](size_t token, size_t head) {
      const std::span<const float> vector(from.at(token, head), from.width);
      if (static_cast<CpuCache&>(cache).write(head, position + token, vector)) return;
      (find_beyond(vector, kF32.limit) ? has_lost_values_ : has_overflowed_) = true;
    });
  }

  std::string_view name() const override { return "cpu"; }
  std::string hardware() const override { return "the CPU"; }

  BackendUsage usage() override {
    return {multiplier_.multiplied_bytes(), held_bytes_, std::exchange(peak_bytes_, held_bytes_),
            multiplier_.working_bytes() + workers_.count() * attention_bytes_};
  }

  void observe(InputObserver observer) override { observer_ = std::move(observer); }
  void show_inputs(std::string_view name, View in) override { show(name, in, {}); }

  void add_squares(View values, std::span<float> sums) override {
    for (size_t token = 0; token < values.tokens; ++token) {
      for (size_t head = 0; head < values.heads; ++head) {
        kconv::add_squares(values.at(token, head), values.width, &sums[head * values.width]);
      }
    }
  }

  void check_finite(View values, uint32_t place) override {
    note_non_finite(values);
    const bool has_lost_values = has_lost_values_.exchange(false);
    const bool has_overflowed = has_overflowed_.exchange(false);
    if ((has_lost_values || has_overflowed) && (!fault_ || place < fault_->place)) {
      fault_ = {place, !has_lost_values};
    }
  }

  std::optional<Fault> take_fault() override { return std::exchange(fault_, std::nullopt); }

  void download(View from, std::span<float> to) override {
    copy(from, {to.data(), from.tokens, from.width, from.width});
  }

  void upload(std::span<const float> from, View to) override { std::ranges::copy(from, to.data); }

  void copy(View from, View to) override {
    for_each_vector(from, [&](size_t token, size_t head) {
      std::copy_n(from.at(token, head), from.width, to.at(token, head));
    });
  }

  void clear(View values) override {
    for_each_vector(values, [&](size_t token, size_t head) {
      std::fill_n(values.at(token, head), values.width, 0);
    });
  }

  void look_up(const DeviceWeight& table, std::span<const Token> rows, View out) override {
    for_each_vector(out, [&](size_t token, size_t) {
      std::optional<Scratch> space;
      std::copy_n(CpuWeight::of(table).float_rows(rows[token], 1, space).data, out.width,
                  out.at(token));
    });
  }

  void multiply(const DeviceWeight& weight, View in, View out) override {
    multiplier_.multiply(CpuWeight::of(weight), 0, in, out);
    show(CpuWeight::of(weight).name(), in, out);
  }

  void add(View addend, View sum) override {
    for_each_vector(sum, [&](size_t token, size_t head) {
      add_scaled(addend.at(token, head), 1, sum.width, sum.at(token, head));
    });
  }

  void add_bias(const DeviceWeight& bias, View sum) override {
    for_each_vector(sum, [&](size_t token, size_t head) {
      add_scaled(CpuWeight::of(bias).values().data(), 1, sum.width, sum.at(token, head));
    });
  }

  void normalize(View in, const DeviceWeight& gain, float epsilon, bool centres,
                 View out) override {
    for_each_vector(in, [&](size_t token, size_t head) {
      normalize_vector(in.at(token, head), CpuWeight::of(gain).values(), epsilon, centres,
                       out.at(token, head));
    });
  }

  void gelu(View values) override {
    for_each_vector(values, [&](size_t token, size_t head) {
      gelu_vector({values.at(token, head), values.width});
    });
  }

  void apply_gating(const Gating& gating, View gate, View up) override {
    for_each_vector(gate, [&](size_t token, size_t head) {
      gate_vector(gating.gate_cap, gating.up_cap, up.at(token, head),
                  {gate.at(token, head), gate.width});
    });
  }

  void scale_by_sigmoid(View gate, View values) override {
    for_each_vector(values, [&](size_t token, size_t head) {
      scale_vector_by_sigmoid(gate.at(token, head), {values.at(token, head), values.width});
    });
  }

  void mix_streams(View streams, const DeviceWeight& scorer, float epsilon, View out) override {
    for_each_vector(out, [&](size_t token, size_t) {
      std::vector<float> shares(streams.heads);
      for (size_t i = 0; i < shares.size(); ++i) {
        const float* stream = streams.at(token, i);
        const float mean_square = dot(stream, stream, out.width) / static_cast<float>(out.width);
        shares[i] = dot(CpuWeight::of(scorer).values().data(), stream, out.width) /
                    std::sqrt(mean_square + epsilon);
      }
      softmax(shares, 1);
      std::fill_n(out.at(token), out.width, 0);
      for (size_t i = 0; i < shares.size(); ++i) {
        add_scaled(streams.at(token, i), shares[i], out.width, out.at(token));
      }
    });
  }

  void convolve(const DeviceWeight& taps, View history, View values) override {
    constexpr size_t kChannels = 256;
    workers_.run(divide_up(values.width, kChannels), 1, [&](size_t task) {
      const size_t first = task * kChannels;
      const size_t count = std::min(kChannels, values.width - first);
      std::optional<Scratch> space;
      convolve_channels(CpuWeight::of(taps).float_rows(first, count, space).data,
                        history.part(first, count), values.part(first, count));
    });
  }

  void apply_delta_rule(const DeltaInputs& in, View state, View out) override {
    const std::span<const float> rates = CpuWeight::of(in.rates).values();
    workers_.run(rates.size(), 1, [&](size_t head) {
      apply_delta_rule_to_head(in, head, rates[head], state.at(head), out);
    });
  }

  void rotate(const Rotation& rotation, size_t first_position, View values) override {
    turns_.prepare(CpuWeight::of(*rotation.frequencies).values(), rotation.magnitude,
                   first_position, values.tokens);
    for_each_vector(values, [&](size_t token, size_t head) {
      turns_.apply(token, rotation.pairs_halves, values.at(token, head));
    });
  }

  void attend(const AttentionInputs& in, View out) override {
    attend_on_cpu(workers_, options_.is_exact, in, out);
  }

  std::unique_ptr<Routing> route(const RoutedExperts& experts, View in) override {
    const Activations scores = allocate(in.tokens, experts.count);
    multiply(*experts.router, in, scores);
    // A score that is not finite would only lose its expert, and leave no trace.
    note_non_finite(scores);
    return std::make_unique<CpuRouting>(experts, scores);
  }

  void add_experts(const RoutedExperts& experts, Routing& routing, View in, View sum) override {
    if (on_routing) on_routing(experts, routing);
    static_cast<CpuRouting&>(routing).add_outputs(experts, *this, multiplier_, observer_, in, sum);
  }

 private:
  void show(std::string_view name, View in, View out) const {
    if (observer_ && !name.empty()) observer_({name, 0, in.heads, false, in, out});
  }

  template <class Work>
  void for_each_vector(const View& view, const Work& work) {
    workers_.for_each_vector(view, work);
  }

  void note_non_finite(View values) {
    for_each_vector(values, [&](size_t token, size_t head) {
      if (find_beyond({values.at(token, head), values.width}, kF32.limit)) has_lost_values_ = true;
    });
  }

  std::shared_ptr<void> hold(uint64_t size_bytes) {
    static constexpr std::align_val_t kCacheLine{64};
    void* memory = ::operator new(size_bytes, kCacheLine);
    held_bytes_ += size_bytes;
    peak_bytes_ = std::max(peak_bytes_, held_bytes_);
    return {memory, [this, size_bytes](void* unused) {
              held_bytes_ -= size_bytes;
              ::operator delete(unused, kCacheLine);
            }};
  }

  BackendOptions options_;
  MappedSource mapped_;
  Workers workers_;
  Multiplier multiplier_;
  Turns turns_;
  InputObserver observer_;
  uint64_t held_bytes_ = 0;
  uint64_t peak_bytes_ = 0;
  uint64_t attention_bytes_ = 0;
  std::atomic<bool> has_lost_values_ = false;  // this and the next, since the last check
  std::atomic<bool> has_overflowed_ = false;
  std::optional<Fault> fault_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options) {
  return std::make_unique<CpuBackend>(options);
}

}  // namespace kconv
