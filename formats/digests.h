// The checksums that other people's formats call for. kconv's own is in hash.h.
#pragma once

#include <memory>
#include <string>

#include "quant/bytes.h"

struct evp_md_ctx_st;

namespace kconv {

inline constexpr uint64_t kSha256Digits = 64;

class ShaHasher {
 public:
  enum class Kind : uint8_t { kSha1, kSha256 };

  explicit ShaHasher(Kind kind);
  void add(Bytes data);
  std::string finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> state_;
};

// As `sha256sum` prints it.
std::string sha256_hex(Bytes data);
uint32_t crc32c(Bytes data);

}  // namespace kconv
