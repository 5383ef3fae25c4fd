#pragma once

#include <gtest/gtest.h>
#include <hwy/highway.h>

#include <functional>

namespace kconv {

// With each vector target that this CPU has.
inline void on_every_target(const std::function<void()>& check) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace kconv
