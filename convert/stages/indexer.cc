#include "convert/stages/indexer.h"

#include <algorithm>
#include <charconv>
#include <map>

#include "convert/graph/computed.h"
#include "convert/graph/leaves.h"
#include "formats/indexer_file.h"
#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

// By layer, and the name that follows "indexer.".
std::map<std::pair<uint32_t, std::string>, const Weight*> indexer_weights(
    const StoreSource& source) {
  constexpr std::string_view kMarker = ".self_attn.indexer.";
  std::map<std::pair<uint32_t, std::string>, const Weight*> found;
  for (const Weight* weight : source.residents()) {
    const std::string& name = weight->name;
    const size_t at = name.find(kMarker);
    if (at == std::string::npos) continue;
    uint32_t layer = 0;
    std::from_chars(&name[name.rfind('.', at - 1) + 1], &name[at], layer);
    found[{layer, name.substr(at + kMarker.size())}] = weight;
  }
  return found;
}

}  // namespace

bool has_indexer(const StoreSource& source) { return !indexer_weights(source).empty(); }

bool is_indexer_of(const StoreSource& source, const InputFile& input) {
  const auto is_same = [&](const IndexerTensor& found, const auto& entry) {
    const auto& [place, weight] = entry;
    source.expect_data(*weight->tensor);
    const FetchingSource bytes;
    return place == std::pair(found.layer, found.stored.name) &&
           std::ranges::equal(bytes.view(found.stored.data), bytes.view(weight->stored->data));
  };
  const std::vector<IndexerTensor> tensors = read_indexer(input);
  const auto weights = indexer_weights(source);
  return std::equal(tensors.begin(), tensors.end(), weights.begin(), weights.end(), is_same);
}

void add_indexer(Plan& plan, const StoreSource& source, const std::string& prefix,
                 bool is_selected) {
  std::vector<IndexerTensor> tensors;
  std::vector<const Weight*> weights;
  for (const auto& [place, weight] : indexer_weights(source)) {
    source.expect_data(*weight->tensor);
    tensors.push_back({place.first, *weight->stored});
    tensors.back().stored.name = place.second;
    weights.push_back(weight);
  }
  if (weights.empty()) {
    fail_input("{}: has no indexer tensors; leave out --out-indexer, which is for Kimi K3.1",
               source.checkpoint().folder());
  }

  plan.add_file(prefix + ".bin").is_selected = is_selected;
  for (size_t i = 0; i < tensors.size(); ++i) {
    plan.add_bytes("header", literal_bytes(indexer_bytes_before(tensors, i)));
    plan.add_tensor({weights[i]->name, weights[i]->tensor, &weights[i]->tensor->exact_codec()});
  }
  plan.add_file(prefix + ".json").is_selected = is_selected;
  std::vector<std::string> parts = indexer_description(tensors, source.config().json());
  for (size_t i = 0; i < parts.size(); ++i) {
    plan.add_bytes("contents", literal_bytes(std::move(parts[i])));
    if (i < weights.size()) {
      plan.add_bytes("contents", sha256_digits(weights[i]->stored->name, weights[i]->stored->data));
    }
  }
}

Plan plan_indexer(const StoreSource& source, const std::string& prefix) {
  Plan plan = source.start_plan("extract --out-indexer", prefix, false);
  plan.dropped.clear();
  add_indexer(plan, source, file_name(prefix));
  return plan;
}

}  // namespace kconv
