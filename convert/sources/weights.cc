#include "convert/sources/weights.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "convert/graph/leaves.h"
#include "convert/sources/adapter.h"
#include "convert/sources/expert_stacks.h"
#include "convert/sources/quantization.h"

namespace kconv {

Weight Weight::plain(const StoredTensor& tensor) {
  const Codec* codec = tensor.dtype->codec;
  return {tensor.name,
          codec != nullptr ? stored_tensor(tensor.name, *codec, tensor.shape, tensor.data)
                           : kconv::stored_bytes(tensor.name, tensor.data),
          &tensor, tensor.dtype->name, tensor.data.size_bytes};
}

void count_dropped(std::vector<DroppedTensors>& dropped, std::string_view rule, uint64_t count) {
  for (DroppedTensors& earlier : dropped) {
    if (earlier.rule != rule) continue;
    earlier.count += count;
    return;
  }
  dropped.push_back({std::string(rule), count});
}

Weights::Weights(const Checkpoint& checkpoint, bool repacks_as_0_1)
    : checkpoint_(checkpoint), repacks_as_0_1_(repacks_as_0_1) {
  Claims claims(checkpoint);
  claims.repacks_as_0_1 = repacks_as_0_1;
  if (checkpoint.is_partial()) {
    claims.notes.push_back(checkpoint.shards().front()->path +
                           " is one shard of several; for the whole model, name its folder");
  }
  claim_quantized(claims);
  notes_ = std::move(claims.notes);
  all_ = std::move(claims.packed);
  dropped_ = std::move(claims.dropped);
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    if (!claims.is_claimed(tensor)) all_.push_back(Weight::plain(tensor));
  }
  merge_adapter(checkpoint, all_, dropped_, notes_);
  stack_experts(checkpoint, all_);
  std::sort(all_.begin(), all_.end(), [](const Weight& a, const Weight& b) {
    return std::tie(a.stored->data.input->index, a.stored->data.offset_bytes, a.name) <
           std::tie(b.stored->data.input->index, b.stored->data.offset_bytes, b.name);
  });
  by_name_.resize(all_.size());
  std::iota(by_name_.begin(), by_name_.end(), 0);
  std::sort(by_name_.begin(), by_name_.end(),
            [&](uint32_t a, uint32_t b) { return all_[a].name < all_[b].name; });
}

const Weight* Weights::find(std::string_view name) const {
  const auto found = std::lower_bound(
      by_name_.begin(), by_name_.end(), name,
      [&](uint32_t index, std::string_view key) { return all_[index].name < key; });
  return found != by_name_.end() && all_[*found].name == name ? &all_[*found] : nullptr;
}

}  // namespace kconv
