#include "runtime/backend.h"

#include "quant/error.h"

namespace kconv {

const Codec& BackendOptions::cache_codec(CacheKind kind, size_t width) const {
  const Codec& codec = kind == CacheKind::kKeys ? *key_type : *value_type;
  if (width % codec.block_weights != 0) {
    fail_usage(
        "--cache-type-{}: {} has blocks of {}, but this model's heads have {} values; choose f16",
        kind == CacheKind::kKeys ? 'k' : 'v', codec.name, codec.block_weights, width);
  }
  return codec;
}

}  // namespace kconv
