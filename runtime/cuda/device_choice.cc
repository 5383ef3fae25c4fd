#include "runtime/cuda/device_choice.h"

#include <cmath>
#include <numeric>
#include <random>

#include "convert/graph/leaves.h"
#include "quant/error.h"
#include "runtime/cpu/cpu_backend.h"

namespace kconv {
namespace {

constexpr size_t kProbeWidth = 256;
constexpr size_t kProbeTokens = 12;

TensorPtr random_tensor(const Codec& codec, const Shape& shape) {
  std::minstd_rand random(codec.gguf_id + 1);
  std::vector<float> values(element_count(shape));
  for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
  std::string bytes(codec.bytes_for(values.size()), '\0');
  codec.encode(values, writable_bytes(std::span(bytes)));
  return literal_tensor(codec, shape, std::move(bytes));
}

// A look-up, a norm, attention, and products of one token and of many with the commonest types.
std::vector<float> solve_probe(Backend& backend) {
  constexpr size_t kRows = 8;
  const std::array codecs{&kBF16, &kQ8_0, &kQ4_0, &kQ4_K, &kMXFP4};
  std::array<Token, kProbeTokens> tokens{};
  std::iota(tokens.begin(), tokens.end(), 0);
  const Activations states = backend.allocate(kProbeTokens, kProbeWidth);
  backend.look_up(*backend.load("", random_tensor(kF16, {kProbeTokens, kProbeWidth})), tokens,
                  states);
  backend.normalize(states, *backend.load("", random_tensor(kF32, {kProbeWidth})), 1e-6F, false,
                    states);

  const CachePtr keys = backend.make_cache(CacheKind::kKeys, kProbeTokens, 1, kProbeWidth);
  const Activations mixed = backend.allocate(kProbeTokens, kProbeWidth);
  backend.remember(states, 0, *keys);
  backend.attend({states, 0, *keys, nullptr, 0.02F}, mixed);

  const Activations products = backend.allocate(kProbeTokens, codecs.size() * kRows);
  for (size_t i = 0; i < codecs.size(); ++i) {
    const WeightPtr weight = backend.load("", random_tensor(*codecs[i], {kRows, kProbeWidth}));
    const View own = products.part(i * kRows, kRows);
    backend.multiply(*weight, mixed.rows(0, 1), own.rows(0, 1));
    backend.multiply(*weight, mixed.rows(1, kProbeTokens - 1), own.rows(1, kProbeTokens - 1));
  }
  std::vector<float> results(products.tokens * products.width);
  backend.download(products, results);
  return results;
}

std::unique_ptr<Backend> open_gpu(const BackendOptions& options, const GpuOptions& gpu) {
  std::unique_ptr<Backend> backend = make_cuda_backend(options, gpu);
  const std::vector<float> found = solve_probe(*backend);
  const std::vector<float> expected =
      solve_probe(*make_cpu_backend({.threads = 1, .key_type = options.key_type}));
  // The results are about 3 in size, and inputs of 8 bits move them by about 0.02.
  const float tolerance = options.is_exact && *options.key_type == kF32 ? 1e-3F : 0.15F;
  if (!std::ranges::equal(found, expected,
                          [&](float a, float b) { return std::abs(a - b) <= tolerance; })) {
    fail_resource(
        "cuda: {} and the CPU disagree on a small problem; use --device cpu, and please report it",
        backend->hardware());
  }
  return backend;
}

}  // namespace

ChosenDevice choose_device(DeviceKind kind, const BackendOptions& options, const GpuOptions& gpu) {
  if (kind == DeviceKind::kCuda) return {open_gpu(options, gpu)};
  if (kind == DeviceKind::kCpu || !has_gpu()) return {make_cpu_backend(options)};
  try {
    std::unique_ptr<Backend> backend = open_gpu(options, gpu);
    std::string note =
        fmt::format("using {}, which agrees with the CPU on a small problem", backend->hardware());
    return {std::move(backend), std::move(note)};
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kResource && error.kind() != ErrorKind::kUsage) throw;
    const std::string_view message = error.what();
    return {make_cpu_backend(options),
            fmt::format("using the CPU ({})", message.substr(0, message.rfind(';')))};
  }
}

}  // namespace kconv
