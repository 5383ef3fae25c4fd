// XXH3-128.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "quant/bytes.h"

struct XXH3_state_s;

namespace kconv {

struct Hash {
  uint64_t high = 0;
  uint64_t low = 0;

  bool operator==(const Hash&) const = default;
  // 32 digits, as `xxh128sum` prints them.
  std::string hex() const;
  static std::optional<Hash> from_hex(std::string_view digits);
};

Hash hash_of(Bytes data);

class Hasher {
 public:
  Hasher();
  void add(Bytes data);
  // Fields carry their length, so that "ab", "c" differs from "a", "bc".
  void add_field(std::string_view text);
  void add_field(uint64_t number);
  Hash result() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

}  // namespace kconv
