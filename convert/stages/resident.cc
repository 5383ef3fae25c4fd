#include "convert/stages/resident.h"

#include "convert/graph/leaves.h"
#include "convert/sources/settings_keys.h"
#include "formats/inventory.h"
#include "formats/io/path.h"

namespace kconv {
namespace {

constexpr std::string_view kMetaFiles =
    "config.json generation_config.json tokenizer_config.json tiktoken.model LICENSE "
    "tokenization_kimi.py encoding_k3.py README.md "
    // These are in none of Kimi K3's releases, but other models' spines are made from them.
    "tokenizer.json tokenizer.model vocab.json merges.txt added_tokens.json "
    "special_tokens_map.json chat_template.jinja chat_template.json";

}  // namespace

Plan plan_meta(const StoreSource& source, const std::string& folder) {
  Plan plan = source.start_plan("extract --out-meta", folder, true);
  plan.dropped.clear();
  plan.is_confusable = [](std::string_view name) {
    return is_loaded_companion(name) || name == kPickledAdapterName;
  };
  for (const auto& input : source.checkpoint().inputs()) {
    if (!is_among(input->name, kMetaFiles)) continue;
    plan.add_file(input->name).attributes_from = input.get();
    plan.add_bytes("contents",
                   stored_bytes(input->name, {input.get(), 0, input->status.size_bytes}));
  }
  plan.add_file(std::string(kInventoryName)).is_entry = true;
  for (std::string& part : inventory_of(source.checkpoint())) {
    plan.add_bytes("contents", literal_bytes(std::move(part)));
  }
  return plan;
}

Plan plan_resident(const StoreSource& source, const std::string& folder, std::string_view inner) {
  Plan plan = source.start_plan("extract --out-resident", folder, true);
  for (const Weight* weight : source.residents()) {
    const std::vector<NamedTensor> own{{weight->name, weight->tensor}};
    for (const NamedTensor& part : weight->is_packed ? weight->tensor->planes() : own) {
      plan.add_file(join_path(inner, part.name));
      plan.add_tensor({part.name, part.tensor, &part.tensor->exact_codec(),
                       source.checkpoint().find(part.name)});
    }
  }
  return plan;
}

}  // namespace kconv
