#pragma once

#include <functional>

#include "convert/sources/model_config.h"
#include "convert/sources/weights.h"

namespace kconv {

// The ledger in which an architecture accounts for every source tensor, and names its own.
class TensorMap {
 public:
  // Both must outlive the map.
  TensorMap(const Weights& weights, const ModelConfig& config);

  const ModelConfig& config() const { return config_; }
  const Weights& weights() const { return weights_; }
  bool has(std::string_view source_name) const { return weights_.find(source_name) != nullptr; }

  // An input error unless the tensor is there, holds numbers and has this shape.
  TensorPtr take(const std::string& source_name, const Shape& shape);
  // The same with any shape.
  TensorPtr take(const std::string& source_name);
  void put(std::string name, TensorPtr tensor);
  // Takes `source_module`.weight and puts it as `module`.weight.
  void rename(const std::string& source_module, const std::string& module, const Shape& shape);
  // The same for the bias.
  void rename_bias(const std::string& source_module, const std::string& module, uint64_t size);
  // For a bias that a config key calls for. If no layer has one, it is zeros, as in transformers.
  TensorPtr take_optional_bias(const std::string& source_module, uint64_t size);
  // Accounts for the tensors not yet taken whose names match.
  void drop(std::string_view rule, const std::function<bool(std::string_view)>& matches);

  // Whether the tensor's values can be looked at while planning.
  bool is_readable(std::string_view source_name) const;

  // An input error if any tensor was neither taken nor dropped. First drops further heads, scales
  // of activations, and biases of zeros on modules that have none, which GPTQ's and AWQ's exporters
  // write.
  void refuse_unknown();
  bool is_taken(const Weight& weight) const { return fates_[index_of(weight)] == Fate::kTaken; }
  std::vector<NamedTensor>& tensors() { return tensors_; }
  const std::vector<DroppedTensors>& dropped() const { return dropped_; }

 private:
  enum class Fate : uint8_t { kUnknown, kTaken, kDropped };

  bool is_idle_bias(std::string_view name) const;
  size_t index_of(const Weight& weight) const { return &weight - weights_.all().data(); }

  const Weights& weights_;
  const ModelConfig& config_;
  std::vector<Fate> fates_;
  std::vector<NamedTensor> tensors_;
  std::vector<DroppedTensors> dropped_;
};

}  // namespace kconv
