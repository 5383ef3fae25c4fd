#pragma once

#include <map>

#include "runtime/cuda/kernels/routing.h"
#include "runtime/cuda/multiplier.h"
#include "runtime/store/expert_cache.h"

namespace kconv::gpu {

// The experts that a batch chose, each with its tokens. The host must know them to fetch them, so
// this is the one place where a layer waits for the device.
class CudaRouting final : public Routing {
 public:
  // Of gate, up or down.
  using Observer = std::function<void(size_t role, uint32_t expert, View inputs, View outputs)>;

  // `scores` are the router's output.
  CudaRouting(Multiplier& multiplier, const RoutedExperts& experts, View scores);

  void for_each_choice(const Visitor& visit) const override {
    for (const auto& [expert, chosen] : chosen_) {
      for (const Assignment& assignment : chosen.assignments) visit(assignment.token, expert);
    }
  }

  // Takes the experts in the order of their numbers, so that no sum depends on a cache. Returns the
  // bytes that it multiplied.
  uint64_t add_outputs(View in, View sum, const Observer& observer,
                       const std::function<void(double)>& on_progress);

 private:
  struct Chosen {
    std::vector<Assignment> assignments;
    WeightCache::Claim claim;
  };

  void lay_out_stacks();
  void lay_out_file(const Spine& spine);
  WeightCache::Claim claim(uint32_t expert, const LoadedExpert* file);
  void prefetch(uint32_t expert) const;
  // Each has one launch for each projection: of a few tokens of many experts, or of one's tokens.
  void add_together(std::span<const Assignment> assignments, View in, View sum);
  void add_alone(uint32_t expert, std::span<const Assignment> assignments, View in, View sum,
                 const Observer& observer);

  Multiplier& multiplier_;
  const RoutedExperts& experts_;
  std::array<Matrices, 3> matrices_{};  // gate, up and down, within one expert
  uint64_t expert_bytes_ = 0;
  std::map<uint32_t, Chosen> chosen_;
  std::unique_ptr<ExpertCache::Request> request_;  // for those that had no claim
};

}  // namespace kconv::gpu
