#include "formats/digests.h"

#include <isa-l/crc.h>
#include <openssl/sha.h>

#include <algorithm>
#include <array>

#include "quant/error.h"

namespace kconv {

std::string sha256_hex(Bytes data) {
  std::array<uint8_t, SHA256_DIGEST_LENGTH> digest;
  require(SHA256(data.data(), data.size(), digest.data()) != nullptr);
  std::string digits;
  for (const uint8_t byte : digest) digits += fmt::format("{:02x}", byte);
  return digits;
}

uint32_t crc32c(Bytes data) {
  uint32_t crc = UINT32_MAX;
  for (uint64_t done = 0; done < data.size(); done += kGiB) {
    // ISA-L only reads the buffer, although its signature does not say so.
    crc = crc32_iscsi(const_cast<uint8_t*>(&data[done]),
                      static_cast<int>(std::min(kGiB, data.size() - done)), crc);
  }
  return ~crc;
}

}  // namespace kconv
