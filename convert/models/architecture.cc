#include "convert/models/architecture.h"

#include <algorithm>

#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::array kArchitectures{&kGpt2,       &kLlama,   &kMistral,  &kMixtral,
                                    &kQwen2,      &kQwen3,   &kQwen3Moe, &kDeepseekV2,
                                    &kDeepseekV3, &kKimiK25, &kKimiK3};

// `feature` is a member of Architecture.
template <class Feature>
std::string classes_with(Feature Architecture::* feature) {
  std::string names;
  for (const Architecture* row : kArchitectures) {
    if (row->*feature == nullptr) continue;
    names += fmt::format("{}{}", names.empty() ? "" : ", ", row->class_names.front());
  }
  return names;
}

// Null if the class is not known.
const Architecture* named_architecture(const ModelConfig& config) {
  if (config.json().is_null()) {
    fail_input("{}: is missing; download it into the folder with the weights", config.origin());
  }
  if (class_name_of(config).empty()) {
    fail_input("{}: has no \"architectures\"; add a list with the model's class, one of {}",
               config.origin(), classes_with(&Architecture::describe));
  }
  return find_architecture(config);
}

const Architecture& described_architecture(const ModelConfig& config) {
  if (config["model_type"].text() == "deepseek_v4") {
    fail_input(
        "{}: DeepSeek V4 and LILO (model_type deepseek_v4) are not supported for GGUF output or "
        "krun, and stop at \"kconv dequant\"; unpack the model with that, and run the result with "
        "transformers",
        config.origin());
  }
  if (const Architecture* found = named_architecture(config)) return *found;
  fail_input(
      "{}: the architecture \"{}\" is not supported for GGUF output or krun, which cover {}; "
      "unpack it with \"kconv dequant\" for llama.cpp's convert_hf_to_gguf.py, whose GGUF "
      "\"kconv quantize\" takes",
      config.origin(), class_name_of(config), classes_with(&Architecture::describe));
}

ModelConfig with_class_defaults(const ModelConfig& config) {
  const Architecture* architecture = find_architecture(config);
  return architecture != nullptr ? config.with_defaults(architecture->defaults) : config;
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

std::span<const Architecture* const> all_architectures() { return kArchitectures; }

ModelConfig config_of(const Checkpoint& checkpoint) {
  return with_class_defaults({checkpoint.config(), join_path(checkpoint.folder(), kConfigName)});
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

Model build_model(const Weights& weights, bool unsplits_mla) {
  const ModelConfig config = config_of(weights.checkpoint());
  const Architecture& architecture = described_architecture(config);
  if (unsplits_mla && architecture.describe_unsplit == nullptr) {
    fail_usage("--unsplit-mla: is for {}, and {} holds a {}; leave it out",
               classes_with(&Architecture::describe_unsplit), weights.checkpoint().folder(),
               class_name_of(config));
  }
  TensorMap map(weights, config);
  architecture.map_tensors(map);

  Model model{GgufMetadata(config.origin()), std::move(map.tensors())};
  model.metadata.set_string("general.architecture", architecture.gguf_name);
  // A setting that is refused explains more than the tensors that it adds.
  (unsplits_mla ? architecture.describe_unsplit : architecture.describe)(config, model);
  map.refuse_unknown();
  model.dropped = map.dropped();
  return model;
}

const Architecture& architecture_with_experts(const ModelConfig& config) {
  const Architecture* found = named_architecture(config);
  if (found != nullptr && found->expert_layout != nullptr) return *found;
  fail_input(
      "{}: the architecture \"{}\" is not supported for expert files, which cover {}; use \"kconv "
      "{}\" instead",
      config.origin(), class_name_of(config), classes_with(&Architecture::expert_layout),
      found != nullptr ? "quantize" : "dequant");
}

ExpertGeometry expert_geometry(const ModelConfig& config) {
  const ExpertLayout layout =
      architecture_with_experts(config).expert_layout(with_class_defaults(config));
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
