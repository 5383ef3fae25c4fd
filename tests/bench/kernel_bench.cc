// Each kernel alone, on a chunk of the size that the executor uses. Rates count F32 bytes.
#include <benchmark/benchmark.h>

#include <random>
#include <vector>

#include "quant/codec.h"
#include "quant/nibble_planes.h"

namespace kconv {
namespace {

constexpr size_t kWeights = 64 * kKiB;

template <class Work>
void add(const std::string& name, Work work) {
  benchmark::RegisterBenchmark(name.c_str(), [work](benchmark::State& state) {
    while (state.KeepRunning()) work();
    state.SetBytesProcessed(state.iterations() * static_cast<int64_t>(kF32.bytes_for(kWeights)));
  });
}

void run_benchmarks() {
  std::mt19937 random(1);
  std::vector<float> weights(kWeights);
  for (float& weight : weights) weight = std::normal_distribution<float>(0, 0.02F)(random);
  std::vector<uint8_t> codes(kF32.bytes_for(kWeights));
  for (uint8_t& code : codes) code = random() % 61;  // as scales of any type, these are finite
  std::vector<float> space(kWeights);
  const MutableBytes out = writable_bytes(std::span(space));

  for (const Codec& codec : kCodecs) {
    const size_t size = codec.bytes_for(kWeights);
    if (codec.encoder != nullptr) {
      add("encode/" + std::string(codec.name),
          [&, size] { codec.encode(weights, out.first(size)); });
    }
    if (codec.decode != nullptr) {
      add("decode/" + std::string(codec.name),
          [&, size] { codec.decode(Bytes(codes).first(size), space); });
    }
  }
  // From BF16 in main memory, with the checks that a conversion makes.
  std::vector<uint8_t> source(kBF16.bytes_for(2048 * kWeights));
  for (size_t at = 0; at < source.size(); at += kBF16.bytes_for(kWeights)) {
    kBF16.encode(weights, std::span(source).subspan(at, kBF16.bytes_for(kWeights)));
  }
  std::vector<uint8_t> blocks(kSpineQ8_0.bytes_for(2048 * kWeights));
  size_t turn = 0;
  add("spine/Q8_0", [&] {
    turn = (turn + 1) % 2048;
    const Bytes stored =
        Bytes(source).subspan(kBF16.bytes_for(turn * kWeights), kBF16.bytes_for(kWeights));
    benchmark::DoNotOptimize(find_non_finite(kBF16, stored));
    kBF16.decode(stored, space);
    benchmark::DoNotOptimize(find_beyond(space, kSpineQ8_0.limit));
    kSpineQ8_0.encode(space, std::span(blocks).subspan(kSpineQ8_0.bytes_for(turn * kWeights),
                                                       kSpineQ8_0.bytes_for(kWeights)));
  });
  const Bytes nibbles = Bytes(codes).first(kWeights / 2);
  const std::span scales = std::span(weights).first(kWeights / kRunWeights);
  add("unpack/INT4", [&] { unpack_to_bf16(NibbleKind::kInt4, nibbles, scales, out); });
  add("unpack/MXFP4", [&] { unpack_to_bf16(NibbleKind::kE2M1, nibbles, scales, out); });
  add("repack/INT4", [&] { repack_to_blocks(nibbles, codes, 2, out); });
  benchmark::RunSpecifiedBenchmarks();
}

}  // namespace
}  // namespace kconv

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  kconv::run_benchmarks();
}
