#include "convert/stages/extract.h"

#include "convert/models/architecture.h"
#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

IndexRange checked_range(const std::optional<IndexRange>& asked, IndexRange whole,
                         std::string_view flag) {
  if (asked && (asked->first < whole.first || asked->last > whole.last)) {
    fail_usage("{}: {}-{} is outside this model's experts; choose a range within {}-{}", flag,
               asked->first, asked->last, whole.first, whole.last);
  }
  return asked.value_or(whole);
}

bool contains(IndexRange range, uint64_t index) {
  return index >= range.first && index <= range.last;
}

void add_planes(Plan& plan, const Weights& weights, const std::string& weight_name) {
  const Weight* weight = weights.find(weight_name);
  if (weight == nullptr || !weight->is_packed) {
    fail_input(
        "{}: has no packed tensor \"{}\", and expert files hold packed weights; use the model's "
        "INT4 or MXFP4 release",
        weights.checkpoint().folder(), weight_name);
  }
  if (plan.files.back().is_selected) {
    plan.totals.add(weight->encoding, weight->shape(), weight->stored_bytes);
  }
  for (NamedTensor& plane : weight->tensor->planes()) {
    const StoredTensor* stored = weights.checkpoint().find(plane.name);
    const Codec* codec = &plane.tensor->exact_codec();
    plan.add_section({std::move(plane.name), std::move(plane.tensor), codec, stored});
  }
}

}  // namespace

Plan plan_extract(const Weights& weights, const std::string& folder,
                  const ExtractOptions& options) {
  const ModelConfig config = config_of(weights.checkpoint());
  const Architecture& architecture = architecture_with_experts(config);
  const ExpertGeometry geometry = expert_geometry(config);
  const ExpertLayout layout = architecture.expert_layout(config);
  const IndexRange layers =
      checked_range(options.layers, {geometry.first_layer, geometry.end_layer - 1U}, "--layers");
  const IndexRange experts =
      checked_range(options.experts, {0, geometry.experts_per_layer - 1U}, "--expert-range");
  TensorMap map(weights, config);
  architecture.map_tensors(map);
  map.refuse_unknown();

  Plan plan{.stage = "extract",
            .source = &weights.checkpoint(),
            .artifact = named_path(folder),
            .is_folder = true,
            .dropped = map.dropped()};
  const uint64_t file_count =
      uint64_t{geometry.end_layer - geometry.first_layer} * geometry.experts_per_layer;
  plan.sections.reserve(6 * file_count);
  plan.pieces.reserve(6 * file_count);
  for (uint32_t layer = geometry.first_layer; layer < geometry.end_layer; ++layer) {
    for (uint32_t expert = 0; expert < geometry.experts_per_layer; ++expert) {
      PlannedFile& file = plan.add_file(join_path(kExpertFolder, expert_file_name(layer, expert)));
      file.is_selected = contains(layers, layer) && contains(experts, expert);
      for (const std::string& name : layout.weight_names(layer, expert)) {
        add_planes(plan, weights, name);
      }
      if (file.size_bytes == geometry.file_bytes) continue;
      fail_input(
          "{}: calls for experts of {} bytes, but expert {} of layer {} has {}; use the config "
          "that "
          "came with these weights",
          config.origin(), geometry.file_bytes, expert, layer, file.size_bytes);
    }
  }
  uint64_t others = weights.all().size() - 3 * file_count;
  for (size_t i = 0; i < plan.dropped.size(); ++i) {
    others -=
        plan.dropped[i].count - (i < weights.dropped().size() ? weights.dropped()[i].count : 0);
  }
  count_dropped(plan.dropped, "not a routed expert", others);
  return plan;
}

}  // namespace kconv
