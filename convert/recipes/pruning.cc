#include "convert/recipes/pruning.h"

#include <algorithm>

#include "convert/models/decoder.h"
#include "convert/recipes/roles.h"
#include "quant/error.h"

namespace kconv {
namespace {

uint64_t count_below(const std::set<uint64_t>& layers, uint64_t end) {
  return std::distance(layers.begin(), layers.lower_bound(end));
}

void prune_keys(Model& model, const std::set<uint64_t>& layers) {
  GgufMetadata& metadata = model.metadata;
  const uint64_t count = metadata.count(model.key("block_count"));
  if (*layers.rbegin() >= count) {
    fail_usage("--prune-layers: the model has no layer {}; give numbers below {}", *layers.rbegin(),
               count);
  }
  if (layers.size() == count) fail_usage("--prune-layers: would leave no layer; name fewer");
  model.set_count("block_count", count - layers.size());

  // Runs of layers at the start and at the end.
  if (const uint64_t dense = metadata.count(model.key("leading_dense_block_count"), 0); dense > 0) {
    model.set_count("leading_dense_block_count", dense - count_below(layers, dense));
  }
  if (const uint64_t last = metadata.count(model.key("nextn_predict_layers"), 0); last > 0) {
    const uint64_t pruned = layers.size() - count_below(layers, count - std::min(last, count));
    model.set_count("nextn_predict_layers", last - pruned);
  }

  // An array as long as the model is deep has a setting for each layer.
  std::vector<std::string> keys;
  for (const GgufMetadata::Entry& entry : metadata.entries()) {
    const bool is_setting = entry.key.starts_with(model.key("")) || entry.key == kWindowedLayersKey;
    if (is_setting && !entry.key.ends_with("dimension_sections") &&
        entry.type == GgufType::kArray && metadata.array_size(entry.key) == count) {
      keys.push_back(entry.key);
    }
  }
  for (const std::string& key : keys) {
    metadata.filter_array(key, [&](uint64_t layer) { return !layers.contains(layer); });
  }
}

}  // namespace

std::vector<size_t> prune_layers(Model& model, const std::set<uint64_t>& layers) {
  if (!layers.empty()) prune_keys(model, layers);
  std::vector<NamedTensor> tensors;
  std::vector<size_t> places;
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    NamedTensor named = model.tensors[i];
    const auto [layer, rest] = LayerName(model.tensors[i].name);
    if (layer && layers.contains(*layer)) {
      count_dropped(model.dropped, "layers that --prune-layers names");
      continue;
    }
    if (const uint64_t before = count_below(layers, layer.value_or(0)); before != 0) {
      named.name = fmt::format("blk.{}.{}", layer.value_or(0) - before, rest);
    }
    tensors.push_back(std::move(named));
    places.push_back(i);
  }
  model.tensors = std::move(tensors);
  return places;
}

}  // namespace kconv
