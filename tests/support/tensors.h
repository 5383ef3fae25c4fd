// Making, reading and damaging checkpoints.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "convert/graph/tensor.h"

namespace kconv {

struct RawTensor {
  std::string dtype;
  Shape shape;
  std::string bytes;

  template <class T>
  std::vector<T> as() const {
    std::vector<T> values(bytes.size() / sizeof(T));
    std::memcpy(values.data(), bytes.data(), bytes.size());
    return values;
  }
  bool operator==(const RawTensor&) const = default;
};

using RawTensors = std::map<std::string, RawTensor>;

std::vector<float> gaussian(size_t count, uint32_t seed = 1, float deviation = 0.02F);
RawTensor float_tensor(const Codec& codec, Shape shape, std::span<const float> values);
// BF16, and quick to make at any size.
RawTensor noise_tensor(Shape shape, uint32_t seed = 1);

RawTensors read_tensors(const std::string& checkpoint);
void write_tensors(const std::string& path, const RawTensors& tensors);
// Overwrites the start of a tensor's data.
void patch_tensor(const std::string& checkpoint, const std::string& name, std::string_view bytes);
// Leaves the checkpoint in one file, and deletes its index.
void edit_tensors(const std::string& checkpoint, const std::function<void(RawTensors&)>& edit);
// Gives a copy of kimi-k2 an INT4 matrix outside its routed experts.
void pack_shared_expert(const std::string& source);

std::string read_tile(const Tensor& tensor, const Tile& tile, const Codec& codec);
std::vector<float> values_of(const Tensor& tensor);
// Root mean square, with any importance for each column.
double relative_error(std::span<const float> exact, std::span<const float> found,
                      std::span<const float> importance = {});
float largest_difference(std::span<const float> a, std::span<const float> b);

}  // namespace kconv
