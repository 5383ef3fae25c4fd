#include "quant/codec.h"

#include <cmath>

#include "quant/nibble_planes.h"
#include "quant/uncached_copy.h"
#include "tests/support/files.h"
#include "tests/support/targets.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

std::string encoded(const Codec& codec, std::span<const float> weights) {
  return float_tensor(codec, {}, weights).bytes;
}

std::vector<float> decoded(const Codec& codec, const std::string& blocks) {
  std::vector<float> weights(blocks.size() / codec.block_bytes * codec.block_weights);
  codec.decode(bytes_of(blocks), weights);
  return weights;
}

TEST(Codecs, HaveTheirOwnIdsAndBlocksThatNoBandCuts) {
  for (const Codec& codec : kCodecs) {
    EXPECT_EQ(find_codec(codec.gguf_id), &codec) << codec.name;
    EXPECT_EQ(256 % codec.block_weights, 0) << codec.name;
  }
}

TEST(Codecs, DecodeAsGgmlDoes) {
  const RawTensors goldens = read_tensors(data_path("blocks.safetensors"));
  on_every_target([&] {
    for (const Codec& codec : kCodecs) {
      if (!codec.has_blocks()) continue;
      const std::string name(codec.name);
      EXPECT_TRUE(encoded(kF32, decoded(codec, goldens.at(name + ".blocks").bytes)) ==
                  goldens.at(name + ".weights").bytes)
          << name;
    }
  });
}

TEST(Codecs, EncodeQ8AsTheGgufPackageDoes) {
  const RawTensors goldens = read_tensors(data_path("blocks.safetensors"));
  on_every_target([&] {
    EXPECT_EQ(encoded(kQ8_0, goldens.at("input").as<float>()), goldens.at("Q8_0.encoded").bytes);
  });
}

TEST(Codecs, DecodeEveryE8m0Scale) {
  std::vector<uint8_t> exponents(255);
  std::vector<float> expected(255);
  for (int i = 0; i < 255; ++i) {
    exponents[i] = i;
    expected[i] = std::ldexp(1.0F, i - 127);
  }
  on_every_target([&] {
    std::vector<float> scales(255);
    decode_e8m0(exponents, scales);
    EXPECT_EQ(scales, expected);
  });
}

// OCP's 8-bit floating point specification: a bias of 7, no infinity, and one NaN for each sign.
TEST(Codecs, DecodeEveryF8E4m3Code) {
  std::string codes;
  for (int code = 0; code < 256; ++code) codes += static_cast<char>(code);
  on_every_target([&] {
    const std::vector<float> values = decoded(codec_named("F8_E4M3"), codes);
    for (int code = 0; code < 127; ++code) {
      const int significand = code < 8 ? 2 * code : 8 + code % 8;
      EXPECT_EQ(values[code], std::ldexp(significand, code / 8 - 10));
      EXPECT_EQ(values[code + 128], -values[code]);
    }
    EXPECT_TRUE(std::isnan(values[127]) && std::isnan(values[255]));
  });
}

TEST(Codecs, RoundASpinesHalvesToEven) {
  std::vector<float> weights{127, 0.5, 1.5, 2.5, -0.5, -1.5, -126.5, 2.51F};
  weights.resize(64);
  // The inverse of this block's scale is infinite.
  weights[32] = 1e-38F;
  weights[33] = -1e-39F;
  std::string expected("\x00\x3C\x7F\x00\x02\x02\x00\xFE\x82\x03", 10);
  expected.resize(68);
  expected.replace(36, 2, "\x7F\x80");
  on_every_target([&] { EXPECT_EQ(encoded(kSpineQ8_0, weights), expected); });
}

// From IEEE 754's definition.
float value_of_bits(uint32_t bits, int mantissa_bits, int bias) {
  const auto exponent = static_cast<int>(bits >> mantissa_bits);
  const uint32_t mantissa =
      (bits & ((1U << mantissa_bits) - 1)) + (exponent == 0 ? 0 : 1U << mantissa_bits);
  return std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - bias - mantissa_bits);
}

void expect_nearest_even(const Codec& codec, int mantissa_bits, int bias, uint16_t largest) {
  std::vector<float> exact;
  std::vector<float> inputs;
  std::vector<uint16_t> expected;
  for (uint16_t bits = 0; bits < largest; ++bits) {
    const float low = exact.emplace_back(value_of_bits(bits, mantissa_bits, bias));
    const float middle = low + (value_of_bits(bits + 1, mantissa_bits, bias) - low) / 2;
    inputs.insert(inputs.end(), {low, -low, std::nextafter(middle, 0.0F), middle,
                                 std::nextafter(middle, INFINITY)});
    for (const int nearest : {+bits, bits | 0x8000, +bits, bits + bits % 2, bits + 1}) {
      expected.push_back(nearest);
    }
  }
  inputs.push_back(codec.limit);
  expected.push_back(largest);
  on_every_target([&] {
    EXPECT_TRUE(float_tensor(codec, {}, inputs).as<uint16_t>() == expected);
    EXPECT_TRUE(decoded(codec, encoded(codec, exact)) == exact);
  });
}

TEST(Floats, RoundEveryF16ToNearestEven) { expect_nearest_even(kF16, 10, 15, 0x7BFF); }
TEST(Floats, RoundEveryBf16ToNearestEven) { expect_nearest_even(kBF16, 7, 127, 0x7F7F); }

TEST(Floats, FindTheFirstNonFiniteValueAnywhere) {
  on_every_target([] {
    for (const Codec* codec : {&kF32, &kF16, &kBF16}) {
      for (size_t at = 0; at < 70; ++at) {
        std::vector<float> values(70, -codec->limit);
        EXPECT_FALSE(find_non_finite(*codec, bytes_of(encoded(*codec, values))));
        values.back() = values[at] = -INFINITY;
        EXPECT_EQ(find_non_finite(*codec, bytes_of(encoded(*codec, values))), at);
      }
    }
    EXPECT_EQ(find_beyond(std::array{1.0F, -2.0F, NAN}, 2), 2);
  });
}

TEST(NibblePlanes, UnpackEveryCode) {
  constexpr std::array kE2M1{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  const std::vector<float> scales = gaussian(16);
  std::vector<uint8_t> codes;
  std::map<NibbleKind, std::vector<float>> expected;
  for (int byte = 0; byte < 256; ++byte) {
    codes.push_back(byte);
    for (const int code : {byte % 16, byte / 16}) {
      expected[NibbleKind::kInt4].push_back(static_cast<float>(code - 8) * scales[byte / 16]);
      expected[NibbleKind::kE2M1].push_back((code < 8 ? kE2M1[code] : -kE2M1[code - 8]) *
                                            scales[byte / 16]);
    }
  }
  on_every_target([&] {
    for (const auto& [kind, values] : expected) {
      std::string out(kF32.bytes_for(512), '\0');
      unpack_to_f32(kind, codes, scales, writable_bytes(std::span(out)));
      EXPECT_EQ(out, encoded(kF32, values));
      out.resize(kBF16.bytes_for(512));
      unpack_to_bf16(kind, codes, scales, writable_bytes(std::span(out)));
      EXPECT_EQ(out, encoded(kBF16, values));
    }
  });
}

TEST(NibblePlanes, RepackKimiK3sFirstBlock) {
  std::string codes;
  std::string expected;
  for (int run = 0; run < 7; ++run) {
    codes += "\x16\xb9\xce\x23\x85\xab\x9b\xa2\xbc\x88\x0b\xa1\xc5\x89\x99\x98";
    expected += "\x79\xc6\xb1\x89\x8b\xbe\x0c\x13\xa2\x55\xc8\x9b\x8a\x9b\x99\x82\x9a";
  }
  on_every_target([&] {
    std::string out(expected.size(), '\0');
    repack_to_blocks(bytes_of(codes), bytes_of(std::string(7, 0x79)), 1,
                     writable_bytes(std::span(out)));
    EXPECT_EQ(out, expected);
  });
}

TEST(UncachedCopy, CopiesExactlyAtAnyAlignment) {
  const std::string from = noise_tensor({150}).bytes;
  on_every_target([&] {
    for (size_t offset = 0; offset < 70; ++offset) {
      for (const size_t size : {0, 5, 64, 300}) {
        std::string to(400, '.');
        copy_uncached(bytes_of(from).first(size),
                      writable_bytes(std::span(to)).subspan(offset, size));
        EXPECT_EQ(to, std::string(400, '.').replace(offset, size, from, 0, size));
      }
    }
  });
}

}  // namespace
}  // namespace kconv
