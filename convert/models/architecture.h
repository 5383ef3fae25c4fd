// What each architecture provides. The table is in architecture.cc.
#pragma once

#include <array>
#include <span>

#include "convert/models/tensor_map.h"
#include "formats/spine.h"
#include "formats/vocabulary/vocabulary.h"

namespace kconv {

// A model in GGUF's terms, whichever files it came from. The vocabulary is kept apart.
struct Model {
  GgufMetadata metadata;
  std::vector<NamedTensor> tensors;
  std::vector<DroppedTensors> dropped;
  std::vector<std::string> notes;  // what someone who runs it in llama.cpp should know
  // Settings with which llama.cpp would not load it, or would compute another model whatever its
  // flags. Each names the setting and what llama.cpp does.
  std::vector<std::string> incompatibilities;

  // With the architecture's prefix.
  std::string key(std::string_view name) const;
  void set_count(std::string_view name, uint64_t value);
  void set_real(std::string_view name, double value);
  // Null if absent.
  TensorPtr find(std::string_view name) const;
};

struct ExpertLayout {
  uint32_t first_layer;
  uint32_t end_layer;
  uint32_t experts_per_layer;
  uint64_t module_weights;
  // The source names of an expert's gate, down and up weights, from the layer's number on.
  std::array<std::string, 3> (*weight_names)(uint32_t layer, uint32_t expert);
};

// What a spine says besides the model's settings.
struct SpineLabels {
  std::string name;
  StoreKeys store;
  Vocabulary vocabulary;
};

// For a model whose spine has the keys and tensors of another engine, and not llama.cpp's.
struct SpineDialect {
  std::string_view default_name;
  // Writes every key but the architecture. `model` has the tensors that map_tensors() named.
  void (*describe)(const ModelConfig& config, const SpineLabels& labels, Model& model);
  void (*to_llama_cpp)(Model& model);
};

struct Architecture {
  std::span<const std::string_view> class_names;
  // Empty for a model that is known by its class alone.
  std::span<const std::string_view> model_types;
  // As JSON, what transformers' class has for the settings that a config leaves out, and under
  // "attribute_map" any other name that it has for a setting.
  std::string_view defaults;
  // Takes every tensor that the config calls for, and puts a "token_embd.weight". Refuses no
  // setting that leaves the tensors known.
  void (*map_tensors)(TensorMap& map);
  std::string_view gguf_name;
  // Writes llama.cpp's keys, and leaves the tensors as llama.cpp has them.
  void (*describe)(const ModelConfig& config, Model& model);
  // Null if it has no routed experts.
  ExpertLayout (*expert_layout)(const ModelConfig& config) = nullptr;
  const SpineDialect* spine_dialect = nullptr;
  // The same as describe(), but leaves attn_kv_b whole. Null if it has no such layout.
  void (*describe_unsplit)(const ModelConfig& config, Model& model) = nullptr;
};

extern const Architecture kGpt2;
extern const Architecture kLlama;
extern const Architecture kMistral;
extern const Architecture kMixtral;
extern const Architecture kQwen2;
extern const Architecture kQwen3;
extern const Architecture kQwen3Moe;
extern const Architecture kDeepseekV2;
extern const Architecture kDeepseekV3;
extern const Architecture kKimiK25;
extern const Architecture kKimiK3;

std::span<const Architecture* const> all_architectures();

// With the defaults of its class, if that is known.
ModelConfig config_of(const Checkpoint& checkpoint);
// Empty if the config names no class.
std::string_view class_name_of(const ModelConfig& config);
// The one that transformers would load the config as, which its model_type decides. Null if
// unknown.
const Architecture* meant_architecture(const ModelConfig& config);
// The same, but null unless the config's class is a known language model too, so that the
// architecture's tensors must all be there.
const Architecture* find_architecture(const ModelConfig& config);

// The others refuse a model that they do not cover.
Model build_model(const Weights& weights, bool unsplits_mla = false);
const Architecture& architecture_with_experts(const ModelConfig& config);
ExpertGeometry expert_geometry(const ModelConfig& config);
// Gives a model that was read from a spine llama.cpp's keys and tensors.
void translate_spine(Model& model);

}  // namespace kconv
