#pragma once

#include <map>

#include "runtime/cpu/multiplier.h"
#include "runtime/store/expert_cache.h"

namespace kconv {

// The experts that a batch chose, each with its tokens.
class CpuRouting final : public Routing {
 public:
  // `scores` are the router's output.
  CpuRouting(const RoutedExperts& experts, View scores);

  void for_each_choice(const Visitor& visit) const override {
    for (const auto& [expert, choices] : choices_) {
      for (const Choice& choice : choices) visit(choice.token, expert);
    }
  }

  // Takes the experts in the order of their numbers, so no sum depends on a cache or on the batch.
  void add_outputs(const RoutedExperts& experts, Backend& backend, Multiplier& multiplier,
                   const InputObserver& observer, View in, View sum);

 private:
  struct Choice {
    uint32_t token;
    float weight;
  };

  std::map<uint32_t, std::vector<Choice>> choices_;
  std::unique_ptr<ExpertCache::Request> request_;
};

}  // namespace kconv
