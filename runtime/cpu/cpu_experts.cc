#include "runtime/cpu/cpu_experts.h"

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/routing.h"

namespace kconv {
namespace {

void prefetch(const RoutedExperts& experts, size_t expert, size_t inputs) {
  CpuWeight::of(*experts.gate).prefetch(expert * experts.width, experts.width);
  CpuWeight::of(*experts.up).prefetch(expert * experts.width, experts.width);
  CpuWeight::of(*experts.down).prefetch(expert * inputs, inputs);
}

}  // namespace

CpuRouting::CpuRouting(const RoutedExperts& experts, View scores) {
  const auto bias = experts.bias ? CpuWeight::of(*experts.bias).values() : std::span<const float>();
  for (size_t token = 0; token < scores.tokens; ++token) {
    for (const Route& route : choose_experts(experts, {scores.at(token), scores.width}, bias)) {
      choices_[route.expert].push_back({static_cast<uint32_t>(token), route.weight});
    }
  }
  if (experts.cache == nullptr) return;
  std::vector<uint32_t> wanted;
  for (const auto& [expert, choices] : choices_) wanted.push_back(expert);
  request_ = experts.cache->request(experts.layer, wanted);
}

void CpuRouting::add_outputs(const RoutedExperts& experts, Backend& backend, Multiplier& multiplier,
                             const InputObserver& observer, View in, View sum) {
  const auto apply = [&](uint32_t expert, size_t matrix,
                         const std::array<const DeviceWeight*, 3>& weights) {
    const auto project = [&](size_t role, View from, View to) {
      multiplier.multiply(CpuWeight::of(*weights[role]), matrix, from, to);
      if (!observer || experts.names[role].empty()) return;
      observer({experts.names[role], expert, experts.count, true, from, to});
    };
    const std::vector<Choice>& choices = choices_.at(expert);
    for_each_slice(choices.size(), [&](size_t first, size_t count) {
      const Activations states = backend.allocate(count, in.width);
      const Activations gated = backend.allocate(count, experts.width);
      const Activations lifted = backend.allocate(count, experts.width);
      for (size_t i = 0; i < count; ++i) {
        std::copy_n(in.at(choices[first + i].token), in.width, states.at(i));
      }
      project(0, states, gated);
      project(1, states, lifted);
      backend.apply_gating(experts.gating, gated, lifted);
      project(2, gated, states);
      for (size_t i = 0; i < count; ++i) {
        add_scaled(states.at(i), choices[first + i].weight, sum.width,
                   sum.at(choices[first + i].token));
      }
      if (backend.on_expert_progress) {
        backend.on_expert_progress(static_cast<double>(count) /
                                   static_cast<double>(in.tokens * experts.used));
      }
    });
  };
  if (request_) {
    while (const LoadedExpert* next = request_->next()) {
      const CpuWeight gate("", next->gate(), next);
      const CpuWeight up("", next->up(), next);
      const CpuWeight down("", next->down(), next);
      apply(next->id().expert, 0, {&gate, &up, &down});
    }
    return;
  }
  for (auto at = choices_.begin(); at != choices_.end();) {
    const uint32_t expert = at->first;
    if (++at != choices_.end()) prefetch(experts, at->first, in.width);
    apply(expert, expert, {experts.gate.get(), experts.up.get(), experts.down.get()});
  }
}

}  // namespace kconv
