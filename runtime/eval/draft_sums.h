#pragma once

#include <map>

#include "formats/resumable_draft.h"

namespace kconv {

// The F32 tensors of an importance matrix while it is made. Kimi K2's take gigabytes, so they live
// on disk, and only the current layer's are in memory.
class DraftSums {
 public:
  // Gives its place. `about` names what it sums, for errors.
  size_t declare(GgufTensor tensor, std::string about);
  // Numbers that are saved and restored with the sums. They must stay where they are.
  template <class Number>
  void declare_counters(std::span<Number> counters) {
    counters_.push_back(writable_bytes(counters));
  }
  // The most that is ever held.
  uint64_t largest_layer_bytes() const;

  // After this nothing more can be declared. `job` is as for a ResumableDraft.
  void open_file(FileSystem& files, const std::string& path, const GgufMetadata& metadata,
                 const Hash& job);
  ResumableDraft& file() { return *file_; }
  // They start as zeros, and are valid until they are put away.
  std::span<float> sums(size_t place);
  // `origin` names the model, which is at fault if a sum is not finite.
  void put_away(const std::string& origin);

 private:
  std::vector<GgufTensor> tensors_;
  std::vector<std::string> subjects_;
  std::vector<MutableBytes> counters_;
  std::unique_ptr<ResumableDraft> file_;
  std::map<size_t, std::vector<float>> held_;
};

}  // namespace kconv
