#include "formats/io/stream_buffer.h"

#include <sys/mman.h>

#include <new>

#include "formats/io/file_system.h"
#include "quant/error.h"

namespace kconv {

StreamBuffer::StreamBuffer(uint64_t size_bytes, Use use) {
  if (size_bytes == 0) return;
  void* address =
      ::mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_ANONYMOUS | (use == Use::kSparse ? MAP_NORESERVE : 0), -1, 0);
  if (address == MAP_FAILED) throw std::bad_alloc();
  // Huge pages let a direct transfer reach the device as a few long segments.
  ::madvise(address, size_bytes, use == Use::kSparse ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  bytes_ = {static_cast<uint8_t*>(address), size_bytes};
}

StreamBuffer::~StreamBuffer() {
  if (!bytes_.empty()) ::munmap(bytes_.data(), bytes_.size());
}

MutableBytes StreamBuffer::for_transfer(uint64_t file_offset, uint64_t size_bytes) const {
  const uint64_t skipped = file_offset % kStreamAlignment;
  require(skipped + size_bytes <= bytes_.size());
  return bytes_.subspan(skipped, size_bytes);
}

}  // namespace kconv
