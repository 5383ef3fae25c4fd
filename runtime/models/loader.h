#pragma once

#include <map>

#include "runtime/models/network.h"

namespace kconv {

// Gives a network its settings and weights, each checked. Keys lack the architecture's prefix.
class Loader {
 public:
  Loader(const Model& model, ExpertCache* experts, Backend& backend);

  const std::string& origin() const { return model_.metadata.origin(); }
  Backend& backend() const { return backend_; }
  // Null unless the experts are in a store.
  ExpertCache* experts() const { return experts_; }

  uint64_t count(std::string_view key, std::optional<uint64_t> fallback = {}) const;
  // The same, but not 0.
  uint64_t size(std::string_view key, std::optional<uint64_t> fallback = {}) const;
  float real(std::string_view key, std::optional<float> fallback = {}) const;
  bool flag(std::string_view key, bool fallback) const;
  std::string_view text(std::string_view key, std::string_view fallback) const;
  // A whole key's number for the layer, or `fallback` if the model lacks the key.
  int32_t for_layer(std::string_view whole_key, size_t layer, int32_t fallback) const;
  // An input error about the key unless `holds`.
  void expect(bool holds, std::string_view key) const;

  bool has(std::string_view name) const { return tensors_.contains(name); }
  uint64_t vocabulary_size() const;
  // Without the last blocks that only draft further tokens.
  uint64_t layer_count() const;
  // Leading sizes of 1 do not count, since ggml's tools drop them.
  TensorPtr tensor(const std::string& name, const Shape& shape);
  WeightPtr weight(const std::string& name, const Shape& shape) {
    return backend_.load(name, tensor(name, shape));
  }
  // Ignoring a tensor would run some other model than the file's, unless logits do not depend on
  // it.
  void refuse_unused() const;

 private:
  struct Entry {
    TensorPtr tensor;
    bool is_used = false;
  };

  const Model& model_;
  ExpertCache* experts_;
  Backend& backend_;
  std::map<std::string, Entry, std::less<>> tensors_;
};

}  // namespace kconv
