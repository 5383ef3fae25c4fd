#pragma once

// Defines decode_<type> and encode_<type> as calls to the best target's from_<type> and to_<type>.
#define KCONV_DISPATCH_CODEC(type)                                  \
  HWY_EXPORT(from_##type);                                          \
  HWY_EXPORT(to_##type);                                            \
  void decode_##type(Bytes in, std::span<float> out) {              \
    HWY_DYNAMIC_DISPATCH(from_##type)(in, out);                     \
  }                                                                 \
  void encode_##type(std::span<const float> in, MutableBytes out) { \
    HWY_DYNAMIC_DISPATCH(to_##type)(in, out);                       \
  }
