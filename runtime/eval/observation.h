#pragma once

#include "runtime/backend.h"

namespace kconv {

// Shows a backend's inputs to `observer` for as long as it lives.
class Observation {
 public:
  Observation(Backend& backend, InputObserver observer) : backend_(backend) {
    backend.observe(std::move(observer));
  }
  Observation(const Observation&) = delete;
  Observation& operator=(const Observation&) = delete;
  ~Observation() { backend_.observe({}); }

 private:
  Backend& backend_;
};

// Likewise for one of its callbacks.
template <auto kCallback>
class CallbackWatch {
 public:
  template <class Function>
  CallbackWatch(Backend& backend, Function function) : backend_(backend) {
    backend.*kCallback = std::move(function);
  }
  CallbackWatch(const CallbackWatch&) = delete;
  CallbackWatch& operator=(const CallbackWatch&) = delete;
  ~CallbackWatch() { backend_.*kCallback = nullptr; }

 private:
  Backend& backend_;
};

using ExpertWatch = CallbackWatch<&Backend::on_expert_progress>;
using RoutingWatch = CallbackWatch<&Backend::on_routing>;

}  // namespace kconv
