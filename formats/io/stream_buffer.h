#pragma once

#include "quant/bytes.h"

namespace kconv {

// Zeroed, page-aligned memory for streamed transfers. Pages become resident when first touched.
class StreamBuffer {
 public:
  enum class Use : uint8_t { kWhole, kSparse };

  explicit StreamBuffer(uint64_t size_bytes, Use use = Use::kWhole);
  StreamBuffer(const StreamBuffer&) = delete;
  StreamBuffer& operator=(const StreamBuffer&) = delete;
  ~StreamBuffer();

  MutableBytes bytes() const { return bytes_; }
  // `size_bytes` bytes, at an address that suits a transfer at `file_offset`. Takes up to
  // kStreamAlignment bytes more of the buffer.
  MutableBytes for_transfer(uint64_t file_offset, uint64_t size_bytes) const;

 private:
  MutableBytes bytes_;
};

}  // namespace kconv
