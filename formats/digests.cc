#include "formats/digests.h"

#include <isa-l/crc.h>
#include <openssl/evp.h>

#include <algorithm>
#include <array>

#include "quant/error.h"

namespace kconv {

ShaHasher::ShaHasher(Kind kind) : state_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  const EVP_MD* digest = kind == Kind::kSha1 ? EVP_sha1() : EVP_sha256();
  // If OpenSSL could not make its default context, the rest of it would crash.
  if (!state_ || OSSL_LIB_CTX_get0_global_default() == nullptr ||
      EVP_DigestInit_ex(state_.get(), digest, nullptr) != 1) {
    fail_resource("OpenSSL: cannot start a hash; free some memory, or check its configuration");
  }
}

void ShaHasher::add(Bytes data) {
  require(EVP_DigestUpdate(state_.get(), data.data(), data.size()) == 1);
}

std::string ShaHasher::finish() {
  std::array<uint8_t, EVP_MAX_MD_SIZE> digest;
  unsigned size = 0;
  require(EVP_DigestFinal_ex(state_.get(), digest.data(), &size) == 1);
  std::string digits;
  for (const uint8_t byte : std::span(digest).first(size)) digits += fmt::format("{:02x}", byte);
  return digits;
}

std::string sha256_hex(Bytes data) {
  ShaHasher hasher(ShaHasher::Kind::kSha256);
  hasher.add(data);
  return hasher.finish();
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
