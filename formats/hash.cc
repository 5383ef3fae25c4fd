#include "formats/hash.h"

#include <fmt/format.h>
#include <xxhash.h>
// Without this header x86 builds use SSE2, at a third of the speed.
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>
#endif

#include <charconv>
#include <new>

namespace kconv {

std::string Hash::hex() const { return fmt::format("{:016x}{:016x}", high, low); }

std::optional<Hash> Hash::from_hex(std::string_view digits) {
  const auto half = [](const char* first, uint64_t& value) {
    return std::from_chars(first, first + 16, value, 16).ptr == first + 16;
  };
  Hash hash;
  if (digits.size() != 32 || !half(digits.data(), hash.high) || !half(&digits[16], hash.low)) {
    return std::nullopt;
  }
  return hash;
}

Hash hash_of(Bytes data) {
  const XXH128_hash_t hash = XXH3_128bits(data.data(), data.size());
  return {hash.high64, hash.low64};
}

Hasher::Hasher() : state_(XXH3_createState(), [](XXH3_state_t* state) { XXH3_freeState(state); }) {
  if (!state_) throw std::bad_alloc();
  XXH3_128bits_reset(state_.get());
}

void Hasher::add(Bytes data) { XXH3_128bits_update(state_.get(), data.data(), data.size()); }

void Hasher::add_field(std::string_view text) {
  add_field(text.size());
  add(bytes_of(text));
}

void Hasher::add_field(uint64_t number) { add(writable_bytes(std::span(&number, 1))); }

Hash Hasher::result() const {
  const XXH128_hash_t hash = XXH3_128bits_digest(state_.get());
  return {hash.high64, hash.low64};
}

}  // namespace kconv
