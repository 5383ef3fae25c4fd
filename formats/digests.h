// The checksums that other people's formats call for. kconv's own is in hash.h.
#pragma once

#include <string>

#include "quant/bytes.h"

namespace kconv {

inline constexpr uint64_t kSha256Digits = 64;

// As `sha256sum` prints it.
std::string sha256_hex(Bytes data);
uint32_t crc32c(Bytes data);

}  // namespace kconv
