#include "quant/uncached_copy.h"

#include <hwy/cache_control.h>

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/uncached_copy.cc"
#include <hwy/foreach_target.h>

#include "quant/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kconv::HWY_NAMESPACE {

void stream_copy(Bytes from, MutableBytes to) {
  constexpr size_t kLineBytes = 64;
  const auto address = reinterpret_cast<uintptr_t>(to.data());
  const size_t head = std::min<size_t>(round_up(address, kLineBytes) - address, from.size());
  const size_t tail = head + round_down(from.size() - head, kLineBytes);
  std::copy_n(from.data(), head, to.data());
  for (size_t at = head; at < tail; at += sizeof(uint32_t) * hn::Lanes(kWords)) {
    hn::Stream(load_lanes(kWords, &from[at]), kWords, reinterpret_cast<uint32_t*>(&to[at]));
  }
  std::copy_n(from.data() + tail, from.size() - tail, to.data() + tail);
  hwy::FlushStream();
}

}  // namespace kconv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kconv {

HWY_EXPORT(stream_copy);

void copy_uncached(Bytes from, MutableBytes to) { HWY_DYNAMIC_DISPATCH(stream_copy)(from, to); }

}  // namespace kconv
#endif
