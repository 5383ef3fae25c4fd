#include "formats/gguf_key_types.h"

#include <algorithm>
#include <array>

namespace kconv {
namespace {

// Endings of keys' names.
constexpr auto kReals = std::to_array<std::string_view>(
    {"_epsilon", ".freq_base", ".freq_base_swa", ".scale_linear", ".scaling.factor", "attn_factor",
     ".yarn_ext_factor", ".yarn_log_multiplier", ".yarn_beta_fast", ".yarn_beta_slow", "_scale",
     "attention.scale", "_softcapping", ".clamp_kqv", ".max_alibi_bias", ".gate_lower_bound",
     ".situ_beta", ".situ_linear_beta"});
constexpr auto kCounts = std::to_array<std::string_view>(
    {"_count", "_count_kv", "_length", "_length_mla", "_token_id", "_lora_rank", ".sliding_window",
     ".vocab_size", ".pooling_type", ".expert_gating_func", ".nextn_predict_layers",
     ".kda.head_dim", ".conv_kernel", ".attn_res.block_size"});
constexpr auto kFlags = std::to_array<std::string_view>(
    {".add_bos_token", ".add_eos_token", ".add_sep_token", ".add_space_prefix",
     ".remove_extra_whitespaces", ".expert_weights_norm", ".causal", ".finetuned"});
constexpr auto kTexts = std::to_array<std::string_view>(
    {".ggml.model", ".ggml.pre", ".chat_template", ".scaling.type"});
constexpr auto kOfEachLayer = std::to_array<std::string_view>(
    {"feed_forward_length", ".head_count", ".head_count_kv", ".expert_used_count"});

bool has_key_ending(std::string_view key, std::span<const std::string_view> endings) {
  return std::ranges::any_of(endings, [&](std::string_view end) { return key.ends_with(end); });
}

}  // namespace

std::optional<GgufType> type_for_key(std::string_view key, std::string_view architecture) {
  const std::string_view family = key.substr(0, key.find('.'));
  if (key == "general.name" || key == "general.type") return GgufType::kString;
  if (key == "general.file_type") return GgufType::kU32;
  if (key == "split.no" || key == "split.count") return GgufType::kU16;
  if (key == "split.tensors.count") return GgufType::kI32;
  if (family != architecture && family != "tokenizer") return std::nullopt;
  if (key.ends_with("_sparsity_scale")) return std::nullopt;
  if (has_key_ending(key, kReals)) return GgufType::kFloat32;
  if (has_key_ending(key, kCounts)) return GgufType::kU32;
  if (has_key_ending(key, kFlags)) return GgufType::kBool;
  return has_key_ending(key, kTexts) ? std::optional(GgufType::kString) : std::nullopt;
}

bool has_loadable_type(const GgufMetadata& metadata, const GgufMetadata::Entry& entry) {
  const std::string architecture(metadata.string("general.architecture", ""));
  const std::optional<GgufType> wanted = type_for_key(entry.key, architecture);
  if (entry.type != GgufType::kArray) return !wanted || entry.type == *wanted;
  const auto element = static_cast<GgufType>(load<uint32_t>(entry.encoded.data()));
  const bool is_signed = element == GgufType::kI32;
  if (entry.key == "tokenizer.ggml.token_type") return is_signed;
  if (entry.key == "tokenizer.ggml.scores") return is_signed || element == GgufType::kFloat32;
  const bool has_words = is_signed || element == GgufType::kU32;
  return !wanted ||
         (has_words && has_key_ending(entry.key, kOfEachLayer) &&
          metadata.array_size(entry.key) == metadata.count(architecture + ".block_count", 0));
}

std::string_view key_type_name(GgufType type) {
  if (type == GgufType::kU32) return "uint32";
  if (type == GgufType::kFloat32) return "float32";
  return type == GgufType::kBool ? "bool" : "string";
}

}  // namespace kconv
