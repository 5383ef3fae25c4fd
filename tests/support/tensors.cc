#include "tests/support/tensors.h"

#include <random>

#include "formats/checkpoint.h"
#include "tests/support/files.h"

namespace kconv {

std::vector<float> gaussian(size_t count, uint32_t seed, float deviation) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

RawTensor float_tensor(const Codec& codec, Shape shape, std::span<const float> values) {
  RawTensor tensor{std::string(codec.name), std::move(shape),
                   std::string(codec.bytes_for(values.size()), '\0')};
  codec.encode(values, writable_bytes(std::span(tensor.bytes)));
  return tensor;
}

RawTensor noise_tensor(Shape shape, uint32_t seed) {
  // A prime period, so that misplaced data never matches by chance.
  const size_t size = kBF16.bytes_for(element_count(shape));
  RawTensor tensor = float_tensor(kBF16, std::move(shape), gaussian(10007, seed));
  while (tensor.bytes.size() < size) tensor.bytes += tensor.bytes;
  tensor.bytes.resize(size);
  return tensor;
}

RawTensors read_tensors(const std::string& checkpoint) {
  RawTensors tensors;
  const Checkpoint opened(system_files(), checkpoint);
  for (const StoredTensor& tensor : opened.tensors()) {
    tensors[tensor.name] = {std::string(tensor.dtype->name), tensor.shape,
                            std::string(text_of(MappedSource().view(tensor.data)))};
  }
  return tensors;
}

void write_tensors(const std::string& path, const RawTensors& tensors) {
  SafetensorsHeader header;
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header.add(name, *find_dtype(tensor.dtype), tensor.shape);
    data += tensor.bytes;
  }
  write_file(path, header.finish() + data);
}

void patch_tensor(const std::string& checkpoint, const std::string& name, std::string_view bytes) {
  const Checkpoint opened(system_files(), checkpoint);
  const Extent& data = opened.find(name)->data;
  patch_file(data.input->path, data.offset_bytes, bytes);
}

void edit_tensors(const std::string& checkpoint, const std::function<void(RawTensors&)>& edit) {
  RawTensors tensors = read_tensors(checkpoint);
  edit(tensors);
  remove_path(checkpoint + "/model.safetensors.index.json");
  write_tensors(checkpoint + "/model.safetensors", tensors);
}

void pack_shared_expert(const std::string& source) {
  edit_tensors(source, [](RawTensors& tensors) {
    const std::string layer = "model.layers.1.mlp.";
    tensors.erase(layer + "shared_experts.up_proj.weight");
    for (const std::string part : {"packed", "scale", "shape"}) {
      tensors[layer + "shared_experts.up_proj.weight_" + part] =
          tensors.at(layer + "experts.0.up_proj.weight_" + part);
    }
  });
}

std::string read_tile(const Tensor& tensor, const Tile& tile, const Codec& codec) {
  const MappedSource source;
  ReadContext context{source};
  std::string bytes(codec.bytes_for(tile.weights()), '\0');
  read_as(tensor, tile, codec, context, writable_bytes(std::span(bytes)));
  return bytes;
}

std::vector<float> values_of(const Tensor& tensor) {
  return RawTensor{.bytes = read_tile(tensor, tensor.whole(), kF32)}.as<float>();
}

double relative_error(std::span<const float> exact, std::span<const float> found,
                      std::span<const float> importance) {
  double error = 0;
  double energy = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    const double cost = importance.empty() ? 1 : importance[i % importance.size()];
    error += cost * std::pow(double{exact[i]} - found[i], 2);
    energy += cost * std::pow(double{exact[i]}, 2);
  }
  return std::sqrt(error / energy);
}

float largest_difference(std::span<const float> a, std::span<const float> b) {
  if (a.size() != b.size() || a.empty()) return INFINITY;
  float largest = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    const float difference = std::abs(a[i] - b[i]);
    largest = std::isnan(difference) ? INFINITY : std::max(largest, difference);
  }
  return largest;
}

}  // namespace kconv
