// Matrix-vector products at Kimi K2's sizes, beside the bandwidth of a copy within the device.
#include <fmt/format.h>

#include <chrono>
#include <random>

#include "quant/error.h"
#include "runtime/cuda/kernels/matrices.h"
#include "runtime/cuda/kernels/vectors.h"
#include "runtime/cuda/uploader.h"

namespace kconv::gpu {
namespace {

struct Size {
  std::string_view name;
  size_t heads, rows, width;
};
constexpr std::array kSizes{Size{"8 experts' up", 8, 2048, 7168},
                            Size{"8 experts' down", 8, 7168, 2048},
                            Size{"attention out", 1, 7168, 8192}};
// Each product reads another part of this, so that none comes from the GPU's cache.
constexpr uint64_t kPoolBytes = 2 * kGiB;

class Bench {
 public:
  Bench() : uploader_(device_.stream(), 8 * kMiB), pool_(device_.allocate<uint8_t>(kPoolBytes)) {
    uploader_.send(
        kPoolBytes / 8, 8,
        [random = std::mt19937_64()](uint64_t, MutableBytes out) mutable {
          for (size_t at = 0; at < out.size(); at += 8) store(&out[at], random());
        },
        pool_.get());
  }

  void run() {
    constexpr uint64_t kHalf = kPoolBytes / 2;
    bandwidth_ = rate(2 * kHalf, 10, [&](size_t) {
      check(cudaMemcpyAsync(pool_.get(), pool_.get() + kHalf, kHalf, cudaMemcpyDeviceToDevice,
                            device_.stream()),
            "copy");
    });
    fmt::print("{}\t{:.0f} GB/s, read and written by a copy\n", device_.name(), bandwidth_ / 1e9);
    fmt::print("Share of that, in\t{}, {}, {}\n", kSizes[0].name, kSizes[1].name, kSizes[2].name);
    for (const Codec& codec : kCodecs) {
      if (!codec.is_float() && !codec.has_blocks()) continue;
      const std::shared_ptr<WordCodebook> codebook = device_.allocate<WordCodebook>(1);
      if (const WordCodebook* own = word_codebook(codec)) {
        uploader_.send({reinterpret_cast<const uint8_t*>(own), sizeof *own}, codebook.get());
      }
      report(codec.name, codec, {.id = codec.gguf_id, .codebook = codebook.get()});
    }
    report("INT4 planes", kQ4_0, {.plane_scale = PlaneScale::kBF16});
    report("MXFP4 planes", kMXFP4, {.plane_scale = PlaneScale::kE8M0});
  }

 private:
  // The median of several rounds, after one to warm up.
  template <class Launch>
  double rate(uint64_t bytes, size_t repetitions, const Launch& launch) {
    std::array<double, 6> rates{};
    for (double& round : rates) {
      const auto start = std::chrono::steady_clock::now();
      for (size_t i = 0; i < repetitions; ++i) launch(i);
      check(cudaStreamSynchronize(device_.stream()), "compute");
      round = static_cast<double>(bytes * repetitions) /
              std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
    std::sort(rates.begin() + 1, rates.end());
    return rates[3];
  }

  // As in generation, so the time includes rounding the inputs. `codec` is of the same size.
  void report(std::string_view name, const Codec& codec, const MatrixType& type) {
    std::string line(name);
    for (const auto& [title, heads, rows, width] : kSizes) {
      const std::shared_ptr<float> inputs = device_.allocate<float>(heads * width);
      const std::shared_ptr<float> outputs = device_.allocate<float>(heads * rows);
      const View in{inputs.get(), 1, width, 0, heads, width};
      const View out{outputs.get(), 1, rows, 0, heads, rows};
      clear(device_, in);

      const uint64_t matrix_bytes = codec.bytes_for(rows * width);
      std::vector<Assignment> places(kPoolBytes / matrix_bytes / heads * heads);
      for (size_t i = 0; i < places.size(); ++i) places[i].expert = pool_.get() + i * matrix_bytes;
      const std::shared_ptr<Assignment> listed = device_.allocate<Assignment>(places.size());
      uploader_.send(writable_bytes(std::span(places)), listed.get());

      Matrices matrices{type, rows, width,
                        type.plane_scale == PlaneScale::kNone ? codec.bytes_for(width) : width / 2};
      const double speed = rate(heads * matrix_bytes, 200, [&](size_t i) {
        matrices.assignments = listed.get() + i * in.heads % places.size();
        multiply_vectors(device_, matrices, false, in, out);
      });
      line += fmt::format("{}{:3.0f}%", line.size() == name.size() ? "\t" : ", ",
                          100 * speed / bandwidth_);
    }
    fmt::print("{}\n", line);
  }

  Device device_;
  Uploader uploader_;
  std::shared_ptr<uint8_t> pool_;
  double bandwidth_ = 0;
};

}  // namespace
}  // namespace kconv::gpu

int main() {
  try {
    kconv::gpu::Bench().run();
  } catch (const kconv::Error& error) {
    fmt::print(stderr, "gpu_bench: {}\n", error.what());
    return static_cast<int>(error.kind());
  }
}
