#include "convert/models/architecture.h"

#include <algorithm>

#include "convert/models/pooling.h"
#include "convert/text.h"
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

// Null if there is none. `names` is a member of Architecture.
const Architecture* row_with(std::span<const std::string_view> Architecture::* names,
                             std::string_view name) {
  for (const Architecture* row : kArchitectures) {
    if (std::ranges::count(row->*names, name) != 0) return row;
  }
  return nullptr;
}

// Code that comes with a model is taken to compute what transformers' class of the same name does.
// Under any other name it is another model, whatever the model_type.
void refuse_other_code(const ModelConfig& config, const Architecture& architecture,
                       bool pools = false) {
  if (architecture.model_types.empty()) return;
  const Json& code = config.json()["auto_map"];
  const bool is_bare = pools || code["AutoModelForCausalLM"].is_null();
  const std::string& place = code[is_bare ? "AutoModel" : "AutoModelForCausalLM"].text();
  const std::string name = place.substr(place.rfind('.') + 1);
  const std::string family = stem_of(name, "Model");
  if (name.empty() || row_with(&Architecture::class_names, name) != nullptr ||
      row_with(&Architecture::class_names, family + "ForCausalLM") != nullptr ||
      row_with(&Architecture::class_names, family + "LMHeadModel") != nullptr) {
    return;
  }
  fail_input(
      "{}: \"auto_map\" names the model's own code, {}, which kconv does not run; if that "
      "computes what {} does, delete \"auto_map\"",
      config.origin(), place, architecture.class_names.front());
}

// transformers follows these in any architecture, but for the second, which models' own code reads.
void refuse_other_attention(const ModelConfig& config) {
  config.allow_only("is_causal", "true");
  config.allow_only("use_bidirectional_attention", "false");
  if (!config["per_layer_config"].items().empty()) config.refuse_unsupported("per_layer_config");
}

// Null if neither the model_type nor the class is known.
const Architecture* named_architecture(const ModelConfig& config) {
  if (config.json().is_null()) {
    fail_input("{}: is missing; download it into the folder with the weights", config.origin());
  }
  if (const Architecture* found = meant_architecture(config)) {
    refuse_other_code(config, *found);
    refuse_other_attention(config);
    return found;
  }
  if (class_name_of(config).empty()) {
    fail_input("{}: has no \"architectures\"; add a list with the model's class, one of {}",
               config.origin(), classes_with(&Architecture::describe));
  }
  if (const Architecture* row = row_with(&Architecture::class_names, class_name_of(config))) {
    fail_input(
        "{}: \"model_type\" is \"{}\", which is not supported, and it decides what transformers "
        "loads; if the model is a plain {}, write \"{}\" there",
        config.origin(), config.json()["model_type"].text(), class_name_of(config),
        row->model_types.front());
  }
  return nullptr;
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
  const Architecture* architecture = meant_architecture(config);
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
  const std::string_view name = names.empty() ? std::string_view() : names.front().text();
  // PyTorch's FSDP2 trains a subclass with this prefix, and transformers saves that name.
  constexpr std::string_view kSharded = "FSDP";
  return name.starts_with(kSharded) ? name.substr(kSharded.size()) : name;
}

const Architecture* meant_architecture(const ModelConfig& config) {
  const Architecture* of_class = row_with(&Architecture::class_names, class_name_of(config));
  const std::string& type = config.json()["model_type"].text();
  // transformers lacks Kimi's types, and runs the class that the config names.
  if (type.empty() || type == "kimi_k2" || (of_class != nullptr && of_class->model_types.empty())) {
    return of_class;
  }
  return row_with(&Architecture::model_types, type);
}

const Architecture* find_architecture(const ModelConfig& config) {
  const bool is_known = row_with(&Architecture::class_names, class_name_of(config)) != nullptr;
  return is_known ? meant_architecture(config) : nullptr;
}

Model build_model(const Weights& weights, bool unsplits_mla) {
  const ModelConfig config = config_of(weights.checkpoint());
  const Architecture& architecture = described_architecture(config);
  if (unsplits_mla && architecture.describe_unsplit == nullptr) {
    fail_usage("--unsplit-mla: is for {}, and {} holds a {}; leave it out",
               classes_with(&Architecture::describe_unsplit), weights.checkpoint().folder(),
               class_name_of(config));
  }
  if (pools_states(weights.checkpoint())) refuse_other_code(config, architecture, true);
  TensorMap map(weights, config);
  architecture.map_tensors(map);

  Model model{GgufMetadata(config.origin()), std::move(map.tensors())};
  model.metadata.set_string("general.architecture", architecture.gguf_name);
  // A setting that is refused explains more than the tensors that it adds.
  (unsplits_mla ? architecture.describe_unsplit : architecture.describe)(config, model);
  describe_pooling(weights.checkpoint(), model);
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
