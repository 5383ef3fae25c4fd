#include "convert/stages/store_source.h"

#include <algorithm>

#include "convert/graph/leaves.h"
#include "convert/models/decoder.h"
#include "convert/text.h"
#include "formats/io/path.h"
#include "formats/store_location.h"
#include "quant/error.h"

namespace kconv {

StoreSource::StoreSource(const Checkpoint& checkpoint)
    : config_(config_of(checkpoint)),
      architecture_(architecture_with_experts(config_)),
      geometry_(expert_geometry(config_)),
      weights_(checkpoint) {
  if (const InputFile* adapter = checkpoint.companion(kAdapterConfigName)) {
    fail_input(
        "{}: describes an adapter, which an expert store cannot hold; merge it into a GGUF with "
        "\"kconv quantize\"",
        adapter->path);
  }
  TensorMap map(weights_, config_);
  architecture_.map_tensors(map);
  map.refuse_unknown();
  tensors_ = std::move(map.tensors());
  dropped_ = map.dropped();
  find_experts();

  std::vector<bool> is_expert(weights_.all().size());
  for (const Weight* weight : experts_) is_expert[weight - weights_.all().data()] = true;
  for (size_t i = 0; i < is_expert.size(); ++i) {
    if (!is_expert[i] && map.is_taken(weights_.all()[i])) residents_.push_back(&weights_.all()[i]);
  }
  // By name, and without an indexer, so that neither sharding nor that makes another origin.
  std::vector<const Weight*> named = residents_;
  std::erase_if(named, [](const Weight* weight) { return contains(weight->name, ".indexer."); });
  std::ranges::sort(named, {}, &Weight::name);
  origin_ = {.resident_sample = sample(named), .expert_sample = sample(experts_)};
}

// A few bytes from the middle of tensors that are evenly spread over the list.
Hash StoreSource::sample(std::span<const Weight* const> weights) const {
  constexpr size_t kMostTensors = 256;
  Hasher hasher;
  std::array<uint8_t, kKiB> space;
  for (size_t i = 0; i < weights.size(); i += divide_up(weights.size(), kMostTensors)) {
    const Extent& data = weights[i]->stored->data;
    if (!checkpoint().has_data(data)) return {};
    const MutableBytes bytes = std::span(space).first(std::min(space.size(), data.size_bytes));
    data.input->file->read(data.offset_bytes + (data.size_bytes - bytes.size()) / 2, bytes);
    hasher.add(bytes);
  }
  return hasher.result();
}

void StoreSource::find_experts() {
  const ExpertLayout layout = architecture_.expert_layout(config_);
  const std::string layers = DecoderPaths::of(weights_).layers;
  experts_.reserve(3 * geometry_.count());
  for (size_t i = 0; i < geometry_.count(); ++i) {
    for (const std::string& name :
         layout.weight_names(geometry_.at(i).layer, geometry_.at(i).expert)) {
      const Weight* weight = weights_.find(layers + name);
      if (weight == nullptr || weight->scales == nullptr) {
        fail_input(
            "{}: has no packed tensor \"{}\", and expert files hold packed weights; use the "
            "model's INT4 or MXFP4 release",
            checkpoint().folder(), layers + name);
      }
      const StoredTensor& scales = *weight->scales;
      const ExpertPacking packing{scales.dtype->codec != nullptr ? scales.dtype : find_dtype("U8"),
                                  weight->shape().back() / scales.shape.back()};
      if (experts_.empty()) packing_ = packing;
      if (packing != packing_ || 3 * weight->stored_bytes != geometry_.file_bytes) {
        fail_input(
            "{} is packed differently from what the config and the other experts call for; use the "
            "config that came with these weights",
            origin_of(scales.name, scales.data));
      }
      experts_.push_back(weight);
    }
  }
}

Hash StoreSource::norms() const {
  std::map<std::string, std::vector<float>> values;
  for (const auto& [name, tensor] : tensors_) {
    if (!is_hashed_norm(name)) continue;
    std::vector<Extent> reads;
    tensor->list_reads(tensor->whole(), reads);
    const auto is_there = [&](const Extent& read) { return checkpoint().has_data(read); };
    if (!std::ranges::all_of(reads, is_there)) return {};
    try {
      values[name] = fetch_values(*tensor, tensor->whole());
    } catch (const Error&) {
      // An earlier version kept none of them when it deleted a shard. The job finds any damage.
      return {};
    }
  }
  return hash_of_norms(values);
}

Plan StoreSource::start_plan(std::string stage, const std::string& artifact, bool is_folder) const {
  return {.stage = std::move(stage),
          .source = {.checkpoint = &checkpoint()},
          .artifact = named_path(artifact),
          .is_folder = is_folder,
          .origin = origin_,
          .dropped = dropped_};
}

void StoreSource::expect_data(const Tensor& tensor) const {
  std::vector<Extent> reads;
  tensor.list_reads(tensor.whole().with_rows(0, 1), reads);
  for (const Extent& read : reads) {
    if (checkpoint().has_data(read)) continue;
    fail_input("{} has no file in {}; extract the resident tensors again", tensor.origin(0),
               checkpoint().tensor_folder());
  }
}

}  // namespace kconv
