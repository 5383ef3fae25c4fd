#include "runtime/models/loader.h"

#include <algorithm>

#include "convert/recipes/roles.h"
#include "quant/error.h"

namespace kconv {
namespace {

Shape squeezed(const Shape& shape) {
  return {std::ranges::find_if(shape, [](uint64_t size) { return size != 1; }), shape.end()};
}

// Heads for ranking and embedding, and scales for inputs and caches that krun does not round so.
bool is_idle(std::string_view name) {
  static constexpr std::array<std::string_view, 6> kEndings{"cls.output.weight", "dense_2.weight",
                                                            "dense_2.bias",      ".input_scale",
                                                            ".k_scale",          ".v_scale"};
  return std::ranges::any_of(kEndings, [&](std::string_view end) { return name.ends_with(end); });
}

}  // namespace

Loader::Loader(const Model& model, ExpertCache* experts, Backend& backend)
    : model_(model), experts_(experts), backend_(backend) {
  for (const NamedTensor& named : model.tensors) tensors_[named.name] = {named.tensor};
}

uint64_t Loader::count(std::string_view key, std::optional<uint64_t> fallback) const {
  const uint64_t value = model_.metadata.count(model_.key(key), fallback);
  expect(value <= INT32_MAX, key);
  return value;
}

uint64_t Loader::size(std::string_view key, std::optional<uint64_t> fallback) const {
  const uint64_t value = count(key, fallback);
  expect(value != 0, key);
  return value;
}

float Loader::real(std::string_view key, std::optional<float> fallback) const {
  return model_.metadata.real(model_.key(key), fallback);
}

bool Loader::flag(std::string_view key, bool fallback) const {
  return model_.metadata.flag(model_.key(key), fallback);
}

std::string_view Loader::text(std::string_view key, std::string_view fallback) const {
  return model_.metadata.string(model_.key(key), fallback);
}

int32_t Loader::for_layer(std::string_view whole_key, size_t layer, int32_t fallback) const {
  if (!model_.metadata.has(whole_key)) return fallback;
  const std::vector<int32_t> values = model_.metadata.i32s(whole_key);
  if (layer < values.size()) return values[layer];
  fail_input("{}: key \"{}\" has no value for layer {}; convert the model again with kconv",
             model_.metadata.origin(), whole_key, layer);
}

void Loader::expect(bool holds, std::string_view key) const {
  if (holds) return;
  fail_input(
      "{}: key \"{}\" has a value that is not supported; try llama.cpp, or convert the model again "
      "with kconv",
      model_.metadata.origin(), model_.key(key));
}

uint64_t Loader::vocabulary_size() const {
  const auto found = tensors_.find("token_embd.weight");
  return found == tensors_.end() ? 0 : found->second.tensor->rows();
}

uint64_t Loader::layer_count() const {
  const uint64_t drafting = count("nextn_predict_layers", 0);
  expect(drafting < size("block_count"), "nextn_predict_layers");
  return size("block_count") - drafting;
}

TensorPtr Loader::tensor(const std::string& name, const Shape& shape) {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    fail_input("{}: lacks tensor \"{}\"; convert the model again with kconv",
               model_.metadata.origin(), name);
  }
  const TensorPtr& tensor = found->second.tensor;
  if (squeezed(tensor->shape()) != squeezed(shape) ||
      (shape.size() == 1 && tensor->shape().size() != 1)) {
    fail_input(
        "{} has the shape {}, but the model's keys call for {}; convert the model again with kconv",
        tensor->origin(0), to_string(tensor->shape()), to_string(shape));
  }
  if (!tensor->yields(kF32)) {
    fail_input(
        "{} has the type {}, which krun cannot decode; convert the model to a type that "
        "\"kconv quantize --help\" lists",
        tensor->origin(0), tensor->exact_codec().name);
  }
  found->second.is_used = true;
  return tensor;
}

void Loader::refuse_unused() const {
  for (const auto& [name, entry] : tensors_) {
    if (entry.is_used) continue;
    const uint64_t layer = LayerName(name).layer.value_or(0);
    if (layer >= layer_count() && layer < size("block_count")) continue;
    if (is_idle(name)) continue;
    fail_input("{} has no place in this architecture; convert the model again with kconv",
               entry.tensor->origin(0));
  }
}

}  // namespace kconv
