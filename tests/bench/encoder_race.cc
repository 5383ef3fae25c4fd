// Times each of our encoders beside ggml's on one core, and judges both with ggml's decoder.
//
//   encoder_race LIBGGML_BASE WEIGHTS_F32 COLUMNS ROUNDS [TYPE...]
#include <dlfcn.h>

#include <algorithm>
#include <cctype>
#include <chrono>
#include <cmath>
#include <cstdio>

#include "formats/io/file_system.h"
#include "formats/json_writer.h"
#include "quant/codec.h"
#include "quant/error.h"

namespace kconv {
namespace {

class Ggml {
 public:
  explicit Ggml(const std::string& path) : library_(::dlopen(path.c_str(), RTLD_NOW)) {
    if (library_ == nullptr) fail_input("{}", ::dlerror());
  }

  void encode(const Codec& codec, std::span<const float> weights, int64_t columns,
              const float* importance, MutableBytes blocks) const {
    using Encode = size_t(int, const float*, void*, int64_t, int64_t, int64_t, const float*);
    find<Encode>("ggml_quantize_chunk")(static_cast<int>(codec.gguf_id), weights.data(),
                                        blocks.data(), 0, std::ssize(weights) / columns, columns,
                                        importance);
  }

  double relative_error(const Codec& codec, Bytes blocks, std::span<const float> weights) const {
    std::string name(codec.name);
    name.front() = static_cast<char>(std::tolower(name.front()));
    std::vector<float> decoded(weights.size());
    find<void(const void*, float*, int64_t)>("dequantize_row_" + name)(
        blocks.data(), decoded.data(), std::ssize(decoded));
    double error = 0;
    double energy = 0;
    for (size_t i = 0; i < weights.size(); ++i) {
      error += std::pow(double{weights[i]} - decoded[i], 2);
      energy += std::pow(double{weights[i]}, 2);
    }
    return std::sqrt(error / energy);
  }

 private:
  template <class Function>
  Function* find(const std::string& name) const {
    void* symbol = ::dlsym(library_, name.c_str());
    if (symbol == nullptr) fail_input("ggml has no {}", name);
    return reinterpret_cast<Function*>(symbol);
  }

  void* library_;
};

template <class Work>
double seconds_for(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void race(const Ggml& ggml, const Codec& codec, std::span<const float> weights, int64_t columns,
          int rounds, JsonWriter& report) {
  std::vector<uint8_t> ours(codec.bytes_for(weights.size()));
  std::vector<uint8_t> theirs(ours.size());
  double our_seconds = INFINITY;
  double their_seconds = INFINITY;
  for (int round = 0; round < rounds; ++round) {
    our_seconds = std::min(our_seconds, seconds_for([&] { codec.encode(weights, ours); }));
    their_seconds = std::min(
        their_seconds, seconds_for([&] { ggml.encode(codec, weights, columns, nullptr, theirs); }));
  }
  const auto count = static_cast<double>(weights.size());
  report.key(codec.name).begin_object();
  report.member("rate", count / our_seconds).member("ggml_rate", count / their_seconds);
  report.member("error", ggml.relative_error(codec, ours, weights));
  report.member("ggml_error", ggml.relative_error(codec, theirs, weights));
  // With an importance of one everywhere, ggml searches harder and does better.
  ggml.encode(codec, weights, columns, std::vector<float>(columns, 1).data(), theirs);
  report.member("ggml_searched_error", ggml.relative_error(codec, theirs, weights)).end();
}

void race_all(const std::vector<std::string>& arguments) {
  if (arguments.size() < 4) {
    fail_usage("usage: encoder_race LIBGGML_BASE WEIGHTS_F32 COLUMNS ROUNDS [TYPE...]");
  }
  const Ggml ggml(arguments[0]);
  const std::unique_ptr<File> file = system_files().open(arguments[1], Access::kRead);
  std::vector<float> weights(file->status().size_bytes / sizeof(float));
  file->read(0, writable_bytes(std::span(weights)));
  JsonWriter report(1);
  report.begin_object();
  for (const Codec& codec : kCodecs) {
    const bool is_chosen = arguments.size() == 4 || std::ranges::count(arguments, codec.name) != 0;
    if (codec.encoder == nullptr || codec.is_float() || !is_chosen) continue;
    race(ggml, codec, weights, std::stoi(arguments[2]), std::stoi(arguments[3]), report);
  }
  std::puts(report.finish().c_str());
}

}  // namespace
}  // namespace kconv

int main(int argc, char** argv) {
  try {
    kconv::race_all({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
