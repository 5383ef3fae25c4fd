#include "runtime/cuda/cuda_backend.h"

#include "quant/error.h"
#include "runtime/cuda/cuda_experts.h"
#include "runtime/cuda/kernels/attention.h"
#include "runtime/cuda/kernels/recurrence.h"

namespace kconv::gpu {
namespace {

struct CudaCache final : DeviceCache {
  static const Cache& of(const DeviceCache& cache) {
    return static_cast<const CudaCache&>(cache).cache;
  }

  Cache cache;
  std::shared_ptr<uint8_t> memory;
};

CacheType cache_type_of(const Codec& codec, CacheKind kind) {
  if (codec == kF32) return CacheType::kF32;
  if (codec == kF16) return CacheType::kF16;
  if (codec == kBF16) return CacheType::kBF16;
  if (codec == kQ8_0) return CacheType::kQ8_0;
  fail_usage(
      "--cache-type-{}: a GPU has no {} cache; choose f32, f16, bf16 or q8_0, or use --device cpu",
      kind == CacheKind::kKeys ? 'k' : 'v', codec.name);
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const BackendOptions& options, const GpuOptions& gpu)
      : options_(options), multiplier_(device_, options, gpu) {
    const uint64_t taken = multiplier_.cache().most_bytes() + spare_bytes(device_);
    room_bytes_ = device_.memory_bytes() - std::min(device_.memory_bytes(), taken);
    forget_fault();
  }

  std::string_view name() const override { return "cuda"; }
  std::string hardware() const override { return device_.name(); }

  WeightPtr load(std::string name, TensorPtr tensor) override {
    auto weight = std::make_unique<CudaWeight>(std::move(name), std::move(tensor),
                                               options_.is_streamed ? nullptr : &mapped_);
    if (weight->host.tensor().shape().size() == 1) multiplier_.values_of(*weight);
    return weight;
  }

  Activations allocate(size_t tokens, size_t width) override {
    std::shared_ptr<float> memory = device_.allocate<float>(tokens * width);
    return {{memory.get(), tokens, width, width}, std::move(memory)};
  }

  void download(View from, std::span<float> to) override {
    const Activations together = allocate(from.tokens, from.heads * from.width);
    copy(from, together.split(from.heads));
    device_.download(together.data, kF32.bytes_for(together.tokens * together.width), to.data());
  }

  void upload(std::span<const float> from, View to) override {
    const std::shared_ptr<float> sent = multiplier_.upload(from);
    copy({sent.get(), to.tokens, to.width, to.width}, to);
  }

  void copy(View from, View to) override { gpu::copy(device_, from, to); }
  void clear(View values) override { gpu::clear(device_, values); }

  CachePtr make_cache(CacheKind kind, size_t tokens, size_t heads, size_t width) override {
    const Codec& codec = options_.cache_codec(kind, width);
    const size_t vector_bytes = codec.bytes_for(round_up(width, 4));
    auto made = std::make_unique<CudaCache>();
    made->memory = device_.allocate<uint8_t>(tokens * heads * vector_bytes);
    made->cache = {
        made->memory.get(), cache_type_of(codec, kind), codec.limit, tokens, heads, width,
        vector_bytes};
    return made;
  }

  void remember(View from, size_t position, DeviceCache& cache) override {
    gpu::remember(device_, from, position, CudaCache::of(cache), fault_.get());
  }

  BackendUsage usage() override {
    return {multiplied_bytes_, device_.held_bytes(), device_.take_peak_bytes(),
            multiplier_.host_bytes(), room_bytes_};
  }

  void observe(InputObserver observer) override { observer_ = std::move(observer); }
  void show_inputs(std::string_view name, View in) override { show(name, in, {}); }

  void add_squares(View values, std::span<float> sums) override {
    const std::shared_ptr<float> on_device = device_.scratch<float>(sums.size());
    sum_squares(device_, values, on_device.get());
    std::vector<float> fresh(sums.size());
    device_.download(on_device.get(), sums.size_bytes(), fresh.data());
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += fresh[i];
  }

  void check_finite(View values, uint32_t place) override {
    gpu::check_finite(device_, values, place, fault_.get());
  }

  std::optional<Fault> take_fault() override {
    FaultRecord record;
    device_.download(fault_.get(), sizeof record, &record);
    if (record.first == FaultRecord().first) return std::nullopt;
    forget_fault();
    return Fault{static_cast<uint32_t>(record.first / 2), record.first % 2 == 1};
  }

  void look_up(const DeviceWeight& table, std::span<const Token> rows, View out) override {
    multiplier_.look_up(CudaWeight::of(table), rows, out);
  }

  void multiply(const DeviceWeight& weight, View in, View out) override {
    const CudaWeight& own = CudaWeight::of(weight);
    multiplied_bytes_ += in.heads * out.width * own.row_bytes();
    multiplier_.multiply(own, in, out);
    show(own.host.name(), in, out);
  }

  void add(View addend, View sum) override { gpu::add(device_, addend, sum); }
  void add_bias(const DeviceWeight& bias, View sum) override {
    gpu::add_bias(device_, values_of(bias), sum);
  }
  void normalize(View in, const DeviceWeight& gain, float epsilon, bool centres,
                 View out) override {
    gpu::normalize(device_, in, values_of(gain), epsilon, centres, out);
  }
  void gelu(View values) override { gpu::gelu(device_, values); }
  void apply_gating(const Gating& gating, View gate, View up) override {
    gpu::apply_gating(device_, gating, gate, up);
  }
  void scale_by_sigmoid(View gate, View values) override {
    gpu::scale_by_sigmoid(device_, gate, values);
  }
  void mix_streams(View streams, const DeviceWeight& scorer, float epsilon, View out) override {
    gpu::mix_streams(device_, streams, values_of(scorer), epsilon, out);
  }
  void convolve(const DeviceWeight& taps, View history, View values) override {
    gpu::convolve(device_, values_of(taps), history, values);
  }

  void apply_delta_rule(const DeltaInputs& in, View state, View out) override {
    if (in.keys.width > kMostDeltaWidth) {
      fail_input(
          "cuda: delta attention has heads of {} channels, and at most {} fit; use --device cpu",
          in.keys.width, kMostDeltaWidth);
    }
    gpu::apply_delta_rule(device_,
                          {in.queries, in.keys, in.values, in.decays, values_of(in.rates),
                           in.lowest_log_decay, in.strengths},
                          state, out);
  }

  void rotate(const Rotation& rotation, size_t first_position, View values) override {
    gpu::rotate(device_, values_of(*rotation.frequencies),
                CudaWeight::of(*rotation.frequencies).host.tensor().columns(), rotation.magnitude,
                rotation.pairs_halves, first_position, values);
  }

  void attend(const AttentionInputs& in, View out) override {
    const KeyChoice* choice = in.choice;
    const ChosenKeys chosen = choice != nullptr
                                  ? choose_keys(device_, choice->queries, choice->weights,
                                                choice->keys, choice->count, in.position)
                                  : ChosenKeys{};
    gpu::attend(device_, in.queries, in.position, CudaCache::of(in.keys),
                CudaCache::of(in.values != nullptr ? *in.values : in.keys), in.scale, in.window,
                chosen, out);
  }

  std::unique_ptr<Routing> route(const RoutedExperts& experts, View in) override {
    const Activations scores = allocate(in.tokens, experts.count);
    multiply(*experts.router, in, scores);
    note_non_finite(device_, scores, fault_.get());
    return std::make_unique<CudaRouting>(multiplier_, experts, scores);
  }

  void add_experts(const RoutedExperts& experts, Routing& routing, View in, View sum) override {
    if (on_routing) on_routing(experts, routing);
    CudaRouting::Observer observer;
    if (observer_) {
      observer = [&](size_t role, uint32_t expert, View inputs, View outputs) {
        if (experts.names[role].empty()) return;
        observer_({experts.names[role], expert, experts.count, true, inputs, outputs});
      };
    }
    multiplied_bytes_ +=
        static_cast<CudaRouting&>(routing).add_outputs(in, sum, observer, on_expert_progress);
  }

 private:
  void show(std::string_view name, View in, View out) const {
    if (observer_ && !name.empty()) observer_({name, 0, in.heads, false, in, out});
  }

  const float* values_of(const DeviceWeight& weight) {
    return multiplier_.values_of(CudaWeight::of(weight));
  }

  void forget_fault() {
    const FaultRecord none;
    fault_ = multiplier_.upload(std::span(&none, 1));
  }

  BackendOptions options_;
  MappedSource mapped_;
  Device device_;
  Multiplier multiplier_;
  std::shared_ptr<FaultRecord> fault_;
  InputObserver observer_;
  uint64_t multiplied_bytes_ = 0;
  uint64_t room_bytes_ = 0;
};

}  // namespace
}  // namespace kconv::gpu

std::unique_ptr<kconv::Backend> kconv::make_cuda_backend(const BackendOptions& options,
                                                         const GpuOptions& gpu) {
  gpu::cache_type_of(*options.key_type, CacheKind::kKeys);
  gpu::cache_type_of(*options.value_type, CacheKind::kValues);
  return std::make_unique<gpu::CudaBackend>(options, gpu);
}
