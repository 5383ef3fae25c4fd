#include "convert/stages/shards.h"

#include <fmt/format.h>

#include <algorithm>

#include "convert/graph/leaves.h"
#include "convert/models/architecture.h"
#include "convert/models/pooling.h"
#include "convert/sources/encoding.h"
#include "convert/sources/tied_head.h"
#include "convert/text.h"
#include "formats/io/path.h"
#include "formats/json_writer.h"
#include "formats/letter_case.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Rounding these would change which experts run or how a state decays.
bool needs_f32(const Weight& weight) {
  static constexpr std::array<std::string_view, 10> kParameters{"e_score_correction_bias",
                                                                ".gate.bias",
                                                                ".router.bias",
                                                                "A_log",
                                                                "dt_bias",
                                                                "inv_freq",
                                                                "_conv1d.",
                                                                ".o_norm.",
                                                                "attn_sink",
                                                                "hc_"};
  const auto is_in_name = [&](std::string_view part) { return contains(weight.name, part); };
  const bool is_matrix = weight.shape().size() == 2 && weight.name.ends_with(".weight");
  const bool is_router =
      weight.name.ends_with(".gate.weight") || weight.name.ends_with(".router.weight");
  return weight.tensor->native_codec() == kF32 &&
         (is_router || (!is_matrix && std::ranges::any_of(kParameters, is_in_name)));
}

// Wider elements go first within a shard, so that each tensor is aligned for its type.
void add_shard(Plan& plan, std::string name, std::span<Section> sections) {
  std::stable_sort(sections.begin(), sections.end(), [](const Section& a, const Section& b) {
    return find_dtype(a.type())->bits > find_dtype(b.type())->bits;
  });
  SafetensorsHeader header;
  for (const Section& section : sections) {
    header.add(section.name, *find_dtype(section.type()), section.shape());
  }
  plan.add_file(std::move(name));
  plan.add_bytes("header", literal_bytes(header.finish()));
  for (Section& section : sections) plan.add_tensor(std::move(section));
}

// Returns the index.
std::string add_shards(Plan& plan, std::vector<Section> sections, uint64_t max_shard_bytes) {
  constexpr uint64_t kHeaderEntryBytes = 160;  // more than an entry needs besides its name
  constexpr size_t kSpareSections = 256;       // for the small files
  std::vector<uint64_t> sizes;
  uint64_t total_bytes = 0;
  for (const Section& section : sections) {
    sizes.push_back(section.size_bytes() + section.name.size() + kHeaderEntryBytes);
    total_bytes += section.size_bytes();
  }
  const std::vector<size_t> starts = split_by_size(sizes, max_shard_bytes, kHeaderEntryBytes);

  plan.sections.reserve(sections.size() + starts.size() + kSpareSections);
  JsonWriter index(2);
  index.begin_object().key("metadata").begin_object().member("total_size", total_bytes).end();
  index.key("weight_map").begin_object();
  for (size_t i = 1; i < starts.size(); ++i) {
    const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", i, starts.size() - 1);
    const std::span shard = std::span(sections).subspan(starts[i - 1], starts[i] - starts[i - 1]);
    for (const Section& section : shard) index.member(section.name, name);
    add_shard(plan, name, shard);
  }
  return index.finish() + '\n';
}

std::string torch_name(const Codec& codec) {
  if (codec == kBF16) return "bfloat16";
  return codec == kF16 ? "float16" : "float32";
}

// `dtype` is null if no tensor has changed its type.
void correct_config(Json& config, const Codec* dtype) {
  for (const char* key :
       {"quantization_config", "compression_config", "expert_dtype", "transformers_weights"}) {
    config.erase(key);
  }
  for (const char* key : {"dtype", "torch_dtype"}) {
    Json* value = config.find(key);
    if (value != nullptr && dtype != nullptr) *value = {Json::Kind::kString, torch_name(*dtype)};
  }
  if (Json* inner = config.find("text_config")) correct_config(*inner, dtype);
  // The other places in which transformers looks for it.
  for (const char* key : {"decoder", "generator"}) {
    if (Json* inner = config.find(key)) inner->erase("quantization_config");
  }
}

// transformers knows Kimi K2 only as DeepSeek V3, unless the model's own code comes with it.
void use_built_in_class(Json& config, Plan& plan) {
  const std::string& own_class = config["auto_map"]["AutoConfig"].text();
  const std::string own_file = own_class.substr(0, own_class.rfind('.')) + ".py";
  if (config["model_type"].text() != "kimi_k2" ||
      plan.source.checkpoint->companion(own_file) != nullptr) {
    return;
  }
  *config.find("model_type") = {Json::Kind::kString, "deepseek_v3"};
  plan.notes.emplace_back(
      "model_type becomes deepseek_v3, since the source has no code for kimi_k2");
}

void add_small_file(Plan& plan, std::string_view name, TensorPtr bytes) {
  plan.add_file(std::string(name));
  plan.add_bytes("contents", std::move(bytes));
}

// The output has the quantization undone and the adapter merged, and these would announce them.
bool is_spent_settings(std::string_view name) {
  return name == kAdapterConfigName ||
         std::ranges::count(all_source_encodings(), name, &SourceEncoding::settings_file) != 0;
}

bool would_be_loaded(std::string_view name) {
  return name == kSingleShardName || name == kPickledAdapterName || is_spent_settings(name) ||
         is_loaded_companion(name) ||
         (name.starts_with("model-0") && name.ends_with(".safetensors"));
}

}  // namespace

Plan start_checkpoint_plan(std::string stage, const Weights& weights, const std::string& folder) {
  const ModelConfig config = config_of(weights.checkpoint());
  // With the config the result would pass for the model, and load with random weights.
  const InputFile& first = *weights.checkpoint().shards().front();
  if (weights.checkpoint().is_partial() && !config.json().is_null() && !first.status.is_consumed) {
    fail_input("{}: is one shard of several; name the model's folder", first.path);
  }
  if (const Architecture* architecture = find_architecture(config)) {
    TensorMap map(weights, config);
    architecture->map_tensors(map);
  }
  return {.stage = std::move(stage),
          .source = {.checkpoint = &weights.checkpoint()},
          .artifact = named_path(folder),
          .is_folder = true,
          .is_confusable = would_be_loaded,
          .dropped = weights.dropped(),
          .notes = weights.notes()};
}

Section plain_section(const Weight& weight, const Codec* dtype) {
  if (!weight.is_numeric()) return {weight.name, weight.tensor, &kRawBytes, weight.stored};
  if (weight.is_packed) return {weight.name, weight.tensor, dtype != nullptr ? dtype : &kBF16};
  const bool is_cast = dtype != nullptr && !needs_f32(weight);
  return {weight.name, weight.tensor, is_cast ? dtype : &weight.tensor->native_codec()};
}

void untie_embeddings(Json& config) {
  config.erase("tie_word_embeddings");
  config.append("tie_word_embeddings", {Json::Kind::kBool, "false"});
}

void untie_text_model(Json& config) {
  if (ties_text_model(config)) untie_embeddings(*config.find("text_config"));
}

Json plain_config(const Weights& weights, const Codec* dtype, Plan& plan) {
  Json config = weights.checkpoint().config();
  correct_config(config, dtype);
  if (is_untied_by_adapter(weights) && !config.is_null()) {
    untie_embeddings(config);
    untie_text_model(config);
  }
  use_built_in_class(config, plan);
  // The output's folder has another name, and its card may be an adapter's.
  if (config["model_type"].text() == "qwen3" && is_named_reranker(weights.checkpoint()) &&
      !contains(lower_case(config["_name_or_path"].text()), "qwen3-reranker")) {
    config.erase("_name_or_path");
    config.append("_name_or_path", {Json::Kind::kString, "Qwen3-Reranker"});
  }
  return config;
}

void add_checkpoint_files(Plan& plan, std::vector<Section> sections, const Json& config,
                          uint64_t max_shard_bytes) {
  std::string index = add_shards(plan, std::move(sections), max_shard_bytes);
  if (!config.is_null()) {
    add_small_file(plan, kConfigName,
                   literal_bytes(JsonWriter(SIZE_MAX).value(config).finish() + '\n'));
  }
  for (const InputFile* input : plan.source.checkpoint->companions()) {
    if (is_spent_settings(input->name)) continue;
    add_small_file(plan, input->name,
                   stored_bytes(input->name, {input, 0, input->status.size_bytes}));
  }
  add_small_file(plan, kIndexName, literal_bytes(std::move(index)));
  plan.files.back().is_entry = true;
}

}  // namespace kconv
