#pragma once

#include "convert/models/architecture.h"
#include "convert/plan.h"

namespace kconv {

// A checkpoint with routed experts, found complete, as the stages that write a store see it.
class StoreSource {
 public:
  // `checkpoint` must outlive this, and the plans that are made from it.
  explicit StoreSource(const Checkpoint& checkpoint);
  StoreSource(const StoreSource&) = delete;
  StoreSource& operator=(const StoreSource&) = delete;

  const Checkpoint& checkpoint() const { return weights_.checkpoint(); }
  const ModelConfig& config() const { return config_; }
  const Architecture& architecture() const { return architecture_; }
  const ExpertGeometry& geometry() const { return geometry_; }
  const ExpertPacking& packing() const { return packing_; }

  // Gate, down and up.
  std::span<const Weight* const> expert(size_t index) const {
    return std::span(experts_).subspan(3 * index, 3);
  }
  // Every other weight that the model uses, in the order of the files.
  const std::vector<const Weight*>& residents() const { return residents_; }
  // As the architecture names them.
  const std::vector<NamedTensor>& tensors() const { return tensors_; }

  // As in Origin. Zero if their shards are not all there.
  Hash norms() const;

  // With no files yet.
  Plan start_plan(std::string stage, const std::string& artifact, bool is_folder) const;
  // An input error if the checkpoint lists the tensor but does not have its data.
  void expect_data(const Tensor& tensor) const;

 private:
  void find_experts();
  Hash sample(std::span<const Weight* const> weights) const;

  ModelConfig config_;
  const Architecture& architecture_;
  ExpertGeometry geometry_;
  Weights weights_;
  ExpertPacking packing_{};
  std::vector<const Weight*> experts_;
  std::vector<const Weight*> residents_;
  std::vector<NamedTensor> tensors_;
  std::vector<DroppedTensors> dropped_;
  Origin origin_;
};

}  // namespace kconv
