#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "formats/io/file_system.h"

namespace kconv {

// The ragged ends of direct writes, held until their neighbours make whole blocks of them. Written
// alone they would go through the cache, and ext4 stops every direct write to a file for each such
// write. Thread-safe.
class EdgeBlocks {
 public:
  using Fragments = std::map<uint64_t, std::string>;  // by offset

  // `data` lies within one block. Returns that block if it is now whole, and forgets it.
  std::optional<std::string> add(uint64_t offset, Bytes data) {
    const std::lock_guard lock(mutex_);
    fragments_[offset] = text_of(data);
    const uint64_t start = round_down(offset, kStreamAlignment);
    const auto first = fragments_.lower_bound(start);
    const auto end = fragments_.lower_bound(start + kStreamAlignment);
    std::string block;
    for (auto it = first; it != end && it->first == start + block.size(); ++it) block += it->second;
    if (block.size() != kStreamAlignment) return std::nullopt;
    fragments_.erase(first, end);
    return block;
  }

  Fragments take_rest() {
    const std::lock_guard lock(mutex_);
    Fragments rest;
    rest.swap(fragments_);
    return rest;
  }

 private:
  std::mutex mutex_;
  Fragments fragments_;
};

}  // namespace kconv
