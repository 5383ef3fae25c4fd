#pragma once

// Defines decode_<type> as a call to the best target's from_<type>.
#define KCONV_DISPATCH_DECODER(type) \
  HWY_EXPORT(from_##type);           \
  void decode_##type(Bytes in, std::span<float> out) { HWY_DYNAMIC_DISPATCH(from_##type)(in, out); }

// Likewise encode_<type> and to_<type>.
#define KCONV_DISPATCH_ENCODER(type)                       \
  HWY_EXPORT(to_##type);                                   \
  void encode_##type(const Rows& rows, MutableBytes out) { \
    HWY_DYNAMIC_DISPATCH(to_##type)(rows, out);            \
  }

#define KCONV_DISPATCH_CODEC(type) KCONV_DISPATCH_DECODER(type) KCONV_DISPATCH_ENCODER(type)
