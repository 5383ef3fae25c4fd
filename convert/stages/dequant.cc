#include "convert/stages/dequant.h"

#include <algorithm>

#include "convert/tiny_weights.h"

namespace kconv {

Plan plan_dequant(const Weights& weights, const std::string& folder,
                  const DequantOptions& options) {
  Plan plan = start_checkpoint_plan("dequant", weights, folder);
  plan.options = {{"dtype", std::string(options.dtype != nullptr ? options.dtype->name : "")},
                  {"max-shard-size", std::to_string(options.max_shard_bytes)}};
  std::vector<Section> sections;
  sections.reserve(weights.all().size());
  for (const Weight& weight : weights.all()) {
    sections.push_back(plain_section(weight, options.dtype));
  }
  const bool unpacks = std::ranges::any_of(weights.all(), &Weight::is_packed);
  const Json config =
      plain_config(weights, options.dtype == nullptr && unpacks ? &kBF16 : options.dtype, plan);
  add_checkpoint_files(plan, std::move(sections), config, options.max_shard_bytes);
  warn_of_tiny_weights(plan);
  return plan;
}

}  // namespace kconv
