#include "convert/models/architecture.h"

#include <algorithm>

#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::array kArchitectures{&kGpt2, &kLlama, &kDeepseek2, &kKimiK3};

// `feature` is the member of Architecture that `purpose` needs.
template <class Feature>
const Architecture& architecture_for(const ModelConfig& config, Feature Architecture::* feature,
                                     std::string_view purpose) {
  if (config.json().is_null()) {
    fail_input("{}: is missing; download it into the folder with the weights", config.origin());
  }
  const Architecture* found = find_architecture(config);
  if (found != nullptr && found->*feature != nullptr) return *found;
  std::string names;
  for (const Architecture* row : kArchitectures) {
    if (row->*feature == nullptr) continue;
    for (const std::string_view name : row->class_names) {
      names += fmt::format("{}{}", names.empty() ? "" : ", ", name);
    }
  }
  fail_input("{}: the architecture \"{}\" is not supported for {}; use one of {}", config.origin(),
             class_name_of(config), purpose, names);
}

}  // namespace

std::string Model::key(std::string_view name) const {
  return fmt::format("{}.{}", metadata.string("general.architecture"), name);
}

void Model::set_count(std::string_view name, uint64_t value) {
  metadata.set_u32(key(name), static_cast<uint32_t>(value));
}

void Model::set_real(std::string_view name, double value) {
  metadata.set_f32(key(name), static_cast<float>(value));
}

TensorPtr Model::find(std::string_view name) const {
  for (const NamedTensor& named : tensors) {
    if (named.name == name) return named.tensor;
  }
  return nullptr;
}

ModelConfig config_of(const Checkpoint& checkpoint) {
  return {checkpoint.config(), join_path(checkpoint.folder(), kConfigName)};
}

std::string_view class_name_of(const ModelConfig& config) {
  const std::span<const Json> names = config.json()["architectures"].items();
  return names.empty() ? std::string_view() : names.front().text();
}

const Architecture* find_architecture(const ModelConfig& config) {
  for (const Architecture* row : kArchitectures) {
    if (std::ranges::count(row->class_names, class_name_of(config)) != 0) return row;
  }
  return nullptr;
}

Model build_model(const Weights& weights) {
  const ModelConfig config = config_of(weights.checkpoint());
  const Architecture& architecture =
      architecture_for(config, &Architecture::describe, "GGUF output or krun");
  TensorMap map(weights, config);
  architecture.map_tensors(map);
  map.refuse_unknown();

  Model model{GgufMetadata(config.origin()), std::move(map.tensors()), map.dropped()};
  model.metadata.set_string("general.architecture", architecture.gguf_name);
  architecture.describe(config, model);
  return model;
}

const Architecture& architecture_with_experts(const ModelConfig& config) {
  return architecture_for(config, &Architecture::expert_layout, "expert files");
}

ExpertGeometry expert_geometry(const ModelConfig& config) {
  const ExpertLayout layout = architecture_with_experts(config).expert_layout(config);
  if (layout.first_layer >= layout.end_layer) {
    fail_input("{}: describes no layer with routed experts; use the model's own config",
               config.origin());
  }
  const ExpertGeometry geometry{
      layout.first_layer, layout.end_layer, layout.experts_per_layer,
      3 * packed_module_bytes(config.json(), config.origin(), layout.module_weights)};
  if (!geometry.is_plausible()) {
    fail_input(
        "{}: describes {} experts of {} bytes, which is not supported; use the model's own config",
        config.origin(), geometry.count(), geometry.file_bytes);
  }
  return geometry;
}

void translate_spine(Model& model) {
  for (const Architecture* row : kArchitectures) {
    if (row->spine_dialect != nullptr &&
        row->gguf_name == model.metadata.string("general.architecture")) {
      row->spine_dialect->to_llama_cpp(model);
    }
  }
}

}  // namespace kconv
