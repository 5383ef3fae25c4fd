// Times each of our encoders beside ggml's on one core, and judges both with ggml's decoder.
//
//   encoder_race LIBGGML_BASE MATRICES.safetensors ROUNDS [TYPE...]
//
// The file holds F32 matrices, and for each a vector NAME.importance.
#include <dlfcn.h>

#include <algorithm>
#include <cctype>
#include <chrono>
#include <cmath>
#include <cstdio>

#include "formats/checkpoint.h"
#include "formats/json_writer.h"
#include "quant/codec.h"
#include "quant/compensation.h"
#include "quant/error.h"

namespace kconv {
namespace {

struct Matrix {
  std::vector<float> weights;
  std::vector<float> importance;
};

std::vector<Matrix> read_matrices(const std::string& path) {
  const Checkpoint file(system_files(), path);
  const auto values_of = [](const StoredTensor& tensor) {
    std::vector<float> values(element_count(tensor.shape));
    tensor.data.input->file->read(tensor.data.offset_bytes, writable_bytes(std::span(values)));
    return values;
  };
  std::vector<Matrix> matrices;
  for (const StoredTensor& tensor : file.tensors()) {
    if (const StoredTensor* importance = file.find(tensor.name + ".importance")) {
      matrices.push_back({values_of(tensor), values_of(*importance)});
    }
  }
  return matrices;
}

class Ggml {
 public:
  explicit Ggml(const std::string& path) : library_(::dlopen(path.c_str(), RTLD_NOW)) {
    if (library_ == nullptr) fail_input("{}", ::dlerror());
  }

  void build_tables(const Codec& codec) const {
    find<void()>("ggml_quantize_free")();
    find<void(uint32_t)>("ggml_quantize_init")(codec.gguf_id);
  }
  bool needs_importance(const Codec& codec) const {
    return find<bool(uint32_t)>("ggml_quantize_requires_imatrix")(codec.gguf_id);
  }

  void encode(const Codec& codec, const Matrix& matrix, const float* importance,
              MutableBytes blocks) const {
    using Encode = size_t(uint32_t, const float*, void*, int64_t, int64_t, int64_t, const float*);
    const int64_t columns = std::ssize(matrix.importance);
    find<Encode>("ggml_quantize_chunk")(codec.gguf_id, matrix.weights.data(), blocks.data(), 0,
                                        std::ssize(matrix.weights) / columns, columns, importance);
  }

  double relative_error(const Codec& codec, Bytes blocks, const Matrix& matrix,
                        bool is_weighted) const {
    std::string name(codec.name);
    for (char& letter : name) {
      letter = letter == 'K' ? letter : static_cast<char>(std::tolower(letter));
    }
    std::vector<float> decoded(matrix.weights.size());
    find<void(const void*, float*, int64_t)>("dequantize_row_" + name)(
        blocks.data(), decoded.data(), std::ssize(decoded));
    double error = 0;
    double energy = 0;
    for (size_t i = 0; i < decoded.size(); ++i) {
      const double cost = is_weighted ? matrix.importance[i % matrix.importance.size()] : 1;
      error += cost * std::pow(double{matrix.weights[i]} - decoded[i], 2);
      energy += cost * std::pow(double{matrix.weights[i]}, 2);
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

// The two take turns on each matrix, and each keeps its best time of the rounds. Errors are
// geometric means over the matrices.
void race(const Ggml& ggml, const Codec& codec, std::span<const Matrix> matrices, bool is_weighted,
          int rounds, JsonWriter& report) {
  struct Totals {
    double seconds = 0;
    double log_error = 0;
  };
  Totals ours;
  Totals theirs;
  double weights = 0;
  double worst_ratio = 0;
  for (const Matrix& matrix : matrices) {
    const std::span<const float> importance =
        is_weighted ? matrix.importance : std::span<const float>();
    // Where ggml cannot do without, it gets an importance of one everywhere.
    const std::vector<float> ones(matrix.importance.size(), 1);
    const float* their_importance =
        !is_weighted && ggml.needs_importance(codec) ? ones.data() : importance.data();
    std::vector<uint8_t> our_blocks(codec.bytes_for(matrix.weights.size()));
    std::vector<uint8_t> their_blocks(our_blocks.size());
    double our_seconds = INFINITY;
    double their_seconds = INFINITY;
    for (int round = 0; round < rounds; ++round) {
      our_seconds = std::min(
          our_seconds, seconds_for([&] { codec.encode(matrix.weights, our_blocks, importance); }));
      their_seconds = std::min(their_seconds, seconds_for([&] {
                                 ggml.encode(codec, matrix, their_importance, their_blocks);
                               }));
    }
    const double our_error = ggml.relative_error(codec, our_blocks, matrix, is_weighted);
    const double their_error = ggml.relative_error(codec, their_blocks, matrix, is_weighted);
    ours = {ours.seconds + our_seconds, ours.log_error + std::log(our_error)};
    theirs = {theirs.seconds + their_seconds, theirs.log_error + std::log(their_error)};
    weights += static_cast<double>(matrix.weights.size());
    worst_ratio = std::max(worst_ratio, our_error / their_error);
  }
  const auto count = static_cast<double>(matrices.size());
  report.key(is_weighted ? "weighted" : "plain").begin_object();
  report.member("rate", weights / ours.seconds).member("ggml_rate", weights / theirs.seconds);
  report.member("error", std::exp(ours.log_error / count));
  report.member("ggml_error", std::exp(theirs.log_error / count));
  report.member("worst_error_ratio", worst_ratio).end();
}

// The time does not depend on the values, so a matrix's own rows stand in for its inputs. Factoring
// is not timed, since a tensor's rows share it.
double compensated_rate(const Codec& codec, std::span<const Matrix> matrices, int rounds) {
  double weights = 0;
  double seconds = 0;
  for (const Matrix& matrix : matrices) {
    const size_t width = Bands::even(matrix.importance.size()).band_columns;
    const size_t rows = matrix.weights.size() / width;
    std::vector<float> sums(triangle_floats(width));
    for (size_t panel = 0; panel < width; panel += kPanelColumns) {
      add_to_panel(matrix.weights.data(), width, rows, panel, sums.data());
    }
    const Compensation compensation =
        factor_covariance(std::move(sums), width, static_cast<float>(rows), 0);
    require(compensation.is_usable());
    const Rows band{std::span(matrix.weights).first(rows * width),
                    std::span(matrix.importance).first(width), &compensation};
    std::vector<uint8_t> blocks(codec.bytes_for(band.weights.size()));
    double best = INFINITY;
    for (int round = 0; round < rounds; ++round) {
      best = std::min(best, seconds_for([&] { codec.encoder(band, blocks); }));
    }
    weights += static_cast<double>(band.weights.size());
    seconds += best;
  }
  return weights / seconds;
}

void race_all(const std::vector<std::string>& arguments) {
  if (arguments.size() < 3) {
    fail_usage("usage: encoder_race LIBGGML_BASE MATRICES.safetensors ROUNDS [TYPE...]");
  }
  const Ggml ggml(arguments[0]);
  const std::vector<Matrix> matrices = read_matrices(arguments[1]);
  JsonWriter report(1);
  report.begin_object();
  for (const Codec& codec : kCodecs) {
    const bool is_chosen = arguments.size() == 3 || std::ranges::count(arguments, codec.name) != 0;
    if (codec.encoder == nullptr || codec.is_float() || !is_chosen) continue;
    const std::vector<float> zeros(codec.block_weights);
    std::vector<uint8_t> block(codec.block_bytes);
    report.key(codec.name).begin_object();
    report.member("start_seconds", seconds_for([&] { codec.encode(zeros, block); }));
    report.member("ggml_start_seconds", seconds_for([&] { ggml.build_tables(codec); }));
    for (const bool is_weighted : {true, false}) {
      race(ggml, codec, matrices, is_weighted, std::stoi(arguments[2]), report);
    }
    if (codec.compensates()) {
      report.member("compensated_rate", compensated_rate(codec, matrices, std::stoi(arguments[2])));
    }
    report.end();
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
