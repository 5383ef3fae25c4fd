#include "convert/recipes/mixes.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>

#include "quant/error.h"

namespace kconv {
namespace {

constexpr uint32_t kMxfp4FileType = 38;

// "blk.7.ffn_down.weight" is layer 7 and role "ffn_down".
struct TensorRole {
  explicit TensorRole(std::string_view name) : role(name.substr(0, name.rfind('.'))) {
    if (!role.starts_with("blk.")) return;
    std::from_chars(role.begin() + 4, role.end(), layer);
    role.remove_prefix(role.find('.', 4) + 1);
  }

  std::string_view role;
  uint64_t layer = 0;
};

struct ModelTraits {
  explicit ModelTraits(const Model& model)
      : layers(model.metadata.count(model.key("block_count"))),
        has_eight_experts(model.metadata.count(model.key("expert_count"), 0) == 8),
        is_tied(model.find("output.weight") == nullptr),
        is_70b(model.metadata.has("llama.block_count") && layers == 80 &&
               model.metadata.count("llama.attention.head_count") !=
                   model.metadata.count("llama.attention.head_count_kv")) {}

  uint64_t layers;
  bool has_eight_experts;
  bool is_tied;
  bool is_70b;
};

// These choose which positions are attended to, so rounding them changes more than a sum.
bool is_of_indexer(const NamedTensor& named) {
  return TensorRole(named.name).role.starts_with("indexer.");
}

// The first and last eighths, and every third layer between.
bool is_sensitive_layer(uint64_t layer, uint64_t layers) {
  return layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
}

const Codec& mixed_type(const NamedTensor& named, const Mix& mix, const ModelTraits& model) {
  const auto [role, layer] = TensorRole(named.name);
  const Codec& base = *mix.base;
  if (role == "output" || (role == "token_embd" && model.is_tied)) {
    return base == kQ8_0 || named.tensor->columns() % base.block_weights != 0 ? kQ8_0 : kQ6_K;
  }
  const bool is_value = role == "attn_v" || role == "attn_qkv";
  if (model.has_eight_experts && (is_value || role == "attn_k")) return kQ8_0;
  if (model.has_eight_experts && role == "attn_output" && base == kQ4_K) return kQ5_K;
  if (mix.sensitive != nullptr && (is_value || role.starts_with("ffn_down")) &&
      is_sensitive_layer(layer, model.layers)) {
    return *mix.sensitive;
  }
  return model.is_70b && is_value && base == kQ4_K ? kQ5_K : base;
}

// For rows that do not divide into the wanted type's blocks.
const Codec& fallback_for(const Codec& wanted, uint64_t columns) {
  if (columns % 32 != 0) return kF16;
  if (wanted == kQ4_K) return kQ5_0;
  return wanted == kQ5_K ? kQ5_1 : kQ8_0;
}

// The label of the type that most weights have.
uint32_t native_file_type(const Model& model, const std::vector<const Codec*>& types) {
  std::map<uint32_t, uint64_t> weights;
  for (size_t i = 0; i < types.size(); ++i) {
    const auto* mix = std::ranges::find(kMixes, types[i], &Mix::base);
    weights[mix == kMixes.end() ? kMxfp4FileType : mix->file_type] +=
        element_count(model.tensors[i].tensor->shape());
  }
  return std::ranges::max_element(weights, {}, [](const auto& entry) { return entry.second; })
      ->first;
}

}  // namespace

bool stays_f32(const NamedTensor& named) {
  const std::string_view role = TensorRole(named.name).role;
  return named.tensor->shape().size() < 2 || role == "ffn_gate_inp" || role == "position_embd" ||
         role == "indexer.proj" || role.find("_conv") != std::string_view::npos;
}

const Mix& mix_named(std::string_view name) {
  const auto is_called = [&](std::string_view known) {
    return std::ranges::equal(
        name, known, [](uint8_t a, uint8_t b) { return std::tolower(a) == std::tolower(b); });
  };
  for (const Mix& mix : kMixes) {
    if (is_called(mix.name) || (mix.name.ends_with("_K_M") && is_called(mix.base->name))) {
      return mix;
    }
  }
  fail_usage("\"{}\" is not a supported type; choose one of {}", name, mix_names());
}

std::string mix_names() {
  std::string names;
  for (const Mix& mix : kMixes) names += fmt::format("{}{}", names.empty() ? "" : ", ", mix.name);
  return names;
}

Recipe choose_types(const Model& model, const Mix& mix, bool is_pure) {
  const ModelTraits traits(model);
  Recipe recipe{.file_type = mix.file_type};
  std::map<std::pair<std::string_view, std::string_view>, uint64_t> fallbacks;
  for (const NamedTensor& named : model.tensors) {
    const Codec* wanted = mix.base;
    if (stays_f32(named)) {
      wanted = &kF32;
    } else if (mix.base == nullptr || (!mix.base->is_float() && is_of_indexer(named))) {
      wanted = &named.tensor->exact_codec();
    } else if (!is_pure && !mix.base->is_float()) {
      wanted = &mixed_type(named, mix, traits);
    }
    const uint64_t columns = named.tensor->columns();
    const Codec& chosen =
        columns % wanted->block_weights == 0 ? *wanted : fallback_for(*wanted, columns);
    if (chosen != *wanted) ++fallbacks[{wanted->name, chosen.name}];
    recipe.types.push_back(&chosen);
  }
  if (mix.base == nullptr) recipe.file_type = native_file_type(model, recipe.types);
  for (const auto& [change, count] : fallbacks) {
    recipe.notes.push_back(
        fmt::format("{} is used for {} tensor{} whose rows do not divide into {} blocks",
                    change.second, count, count == 1 ? "" : "s", change.first));
  }
  return recipe;
}

}  // namespace kconv
