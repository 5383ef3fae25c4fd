#include "runtime/eval/draft_sums.h"

#include "convert/recipes/roles.h"
#include "quant/error.h"

namespace kconv {

size_t DraftSums::declare(GgufTensor tensor, std::string about) {
  tensors_.push_back(std::move(tensor));
  subjects_.push_back(std::move(about));
  return tensors_.size() - 1;
}

uint64_t DraftSums::largest_layer_bytes() const {
  std::map<std::optional<uint64_t>, uint64_t> by_layer;
  uint64_t largest = 0;
  for (const GgufTensor& tensor : tensors_) {
    largest = std::max(largest, by_layer[LayerName(tensor.name).layer] += tensor.size_bytes());
  }
  return largest;
}

void DraftSums::open_file(FileSystem& files, const std::string& path, const GgufMetadata& metadata,
                          const Hash& job) {
  file_ = std::make_unique<ResumableDraft>(files, path, metadata, tensors_, job, counters_);
}

std::span<float> DraftSums::sums(size_t place) {
  std::vector<float>& sums = held_[place];
  if (sums.empty()) {
    sums.resize(element_count(tensors_[place].shape));
    file_->read(place, writable_bytes(std::span(sums)));
  }
  return sums;
}

void DraftSums::put_away(const std::string& origin) {
  for (auto& [place, sums] : held_) {
    if (find_beyond(sums, kF32.limit)) {
      fail_input(
          "{}: the inputs of \"{}\" are too large to square; check it with \"kconv verify "
          "--checksums\"",
          origin, subjects_[place]);
    }
    file_->write(place, writable_bytes(std::span(sums)));
  }
  held_.clear();
}

}  // namespace kconv
