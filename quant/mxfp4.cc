#include "quant/mxfp4.h"

#include <array>

#include "quant/small_floats.h"

namespace kconv {

void decode_mxfp4(Bytes in, std::span<float> out) {
  // GGUF readers give +0 for code 8, where checkpoints mean -0.
  static constexpr std::array<float, 16> kValues{0, 0.5,  1,  1.5,  2,  3,  4,  6,
                                                 0, -0.5, -1, -1.5, -2, -3, -4, -6};
  for (size_t b = 0; b < out.size() / 32; ++b) {
    const Bytes block = in.subspan(b * 17, 17);
    const float scale = from_e8m0(block[0]);
    for (size_t j = 0; j < 16; ++j) {
      out[b * 32 + j] = scale * kValues[block[1 + j] & 15];
      out[b * 32 + j + 16] = scale * kValues[block[1 + j] >> 4];
    }
  }
}

}  // namespace kconv
