// A stand-in for a GPU, which makes the worst of whatever freedom CUDA has. Nothing on a stream
// runs until the host waits for it. A warp runs as far as it can before the next starts, and a lane
// likewise, in a changing order. New memory holds NaN, and so does the target of a copy to shared
// memory until it is waited for. Breaking a rule of CUDA's aborts. Not thread-safe.
#pragma once

#include <cstdint>
#include <set>
#include <source_location>
#include <string>

namespace stand_in {

struct Controls {
  bool has_driver = true;
  int compute_capability = 9;
  uint64_t memory_bytes = uint64_t{8} << 30;

  uint32_t seed = 1;  // of the order of threads
  // When the host waits for a stream, the others run before it and not only as far as it needs.
  bool hurries_other_streams = false;
  // The file and line of a barrier or a wait that is to do nothing.
  std::string omitted_wait;
  // Once `calls` reaches this, one call fails.
  uint64_t failing_call = UINT64_MAX;

  // What has happened so far.
  bool lists_waits = false;
  std::set<std::string> waits;
  uint64_t calls = 0;
  uint64_t launches = 0;
  uint64_t host_waits = 0;  // for a whole stream
  uint64_t uploaded_bytes = 0;
  uint64_t held_bytes = 0;
  uint64_t peak_bytes = 0;
};

Controls& controls();

// For the stand-in's own parts.
bool is_omitted(std::source_location wait);
bool next_call_fails();
void insist(bool holds, const char* rule);

}  // namespace stand_in
