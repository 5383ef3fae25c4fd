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

// Likewise for the progress of its experts.
class ExpertWatch {
 public:
  ExpertWatch(Backend& backend, std::function<void(double)> report) : backend_(backend) {
    backend.on_expert_progress = std::move(report);
  }
  ExpertWatch(const ExpertWatch&) = delete;
  ExpertWatch& operator=(const ExpertWatch&) = delete;
  ~ExpertWatch() { backend_.on_expert_progress = nullptr; }

 private:
  Backend& backend_;
};

}  // namespace kconv
