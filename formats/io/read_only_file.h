#pragma once

#include "formats/io/file_system.h"
#include "quant/error.h"

namespace kconv {

// For what stands in for an input, which is never written.
class ReadOnlyFile : public File {
 public:
  void write(uint64_t /*offset*/, Bytes /*data*/) override { require(false); }
  void stream_out(uint64_t /*offset*/, Bytes /*data*/) override { require(false); }
  void reserve(uint64_t /*size_bytes*/) override { require(false); }
  void extend(uint64_t /*size_bytes*/) override { require(false); }
  void sync() override {}
  bool try_lock(Lock /*kind*/) override { return false; }
};

}  // namespace kconv
