#include "convert/sources/settings_keys.h"

#include <algorithm>

#include "formats/json_writer.h"
#include "formats/letter_case.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::string_view kHarmlessQuantizationKeys =
    // Which modules are quantized, which the tensors show.
    "block_name_to_quantize exclude exclude_modules ignore ignore_layers ignored_layers "
    "inside_layer_modules lm_head module_name_preceding_first_block modules_in_block_to_quantize "
    "modules_to_convert modules_to_not_convert outside_layer_modules packed_modules_mapping "
    "quant_block_list quant_lm_head supported_types targets to_quant_block_names "
    // Who wrote the checkpoint, and from what.
    "_name_or_path autoround_version description global_compression_ratio meta method "
    "model_file_base_name model_name_or_path name_or_path producer provider quant_library "
    "quant_method transformers_version "
    // How the codes were searched for.
    "act_group_aware act_order amp batch_size cache_block_outputs damp_auto_increment "
    "damp_percent dataset duo_scaling enable_alg_ext enable_minmax_tuning enable_norm_bias_tuning "
    "enable_quanted_input enable_torch_compile gradient_accumulate_steps hyb_act iters "
    "low_cpu_mem_usage low_gpu_mem_usage lr minmax_lr model_free model_seqlen mse n_blocks "
    "n_samples nblocks nsamples num_samples observer observer_kwargs pack_impl pad_token_id seed "
    "seqlen tokenizer train_bs true_sequential use_quant_input "
    // The types of the parts, which the tensors show.
    "expert_dtype pack_dtype scale_dtype scale_fmt store_dtype weight_per_tensor zp_dtype "
    // Which kernels run it.
    "backend dequantize disable_exllama disable_exllamav2 do_fuse exllama_config fuse_max_seq_len "
    "max_input_length modules_to_fuse run_compressed use_cuda_fp16 use_exllama "
    "use_optimized_inference use_triton "
    // The rounding of activations and of the attention cache, which is left out.
    "act_bits act_data_type act_dynamic act_group_size act_per_tensor act_sym activation_scale_ub "
    "activation_scheme input_activations kv_cache_quant_algo kv_cache_scheme kv_cache_type "
    "output_activations static_attention_dtype static_attention_granularity static_kv_dtype "
    "static_kv_granularity";

bool asks_for_something(const Json& value) {
  return value.boolean().value_or(!value.text().empty() || !value.items().empty());
}

}  // namespace

bool is_among(std::string_view word, std::string_view words) {
  for (size_t at = 0, end = 0; at < words.size(); at = end + 1) {
    end = std::min(words.find(' ', at), words.size());
    if (words.substr(at, end - at) == word) return true;
  }
  return false;
}

std::optional<std::string> find_unknown_key(const Json& settings, std::string_view words) {
  for (size_t i = 0; i < settings.keys().size(); ++i) {
    const std::string& key = settings.keys()[i];
    if (asks_for_something(settings.items()[i]) && !is_among(key, words)) return key;
  }
  return std::nullopt;
}

void expect_known_keys(const ModelConfig& settings, std::string_view applied) {
  const std::optional<std::string> key =
      find_unknown_key(settings.json(), fmt::format("{} {}", applied, kHarmlessQuantizationKeys));
  if (!key) return;
  fail_input(
      "{}: quantization with \"{}\" {} is not supported, and may change what the weights mean; use "
      "the model's BF16 release, or delete the key if it does not",
      settings.origin(), *key, describe_setting(settings.json()[*key]));
}

void expect_setting(const ModelConfig& settings, std::string_view key, std::string_view values) {
  if (settings.has(key) && !is_among(lower_case(settings.text(key, "")), values)) {
    refuse_setting(settings, key);
  }
}

void refuse_setting(const ModelConfig& settings, std::string_view key) {
  fail_input(
      "{}: quantization with \"{}\" {} is not supported; use the model's BF16 release, or another "
      "of its quantized ones",
      settings.origin(), key, describe_setting(settings[key]));
}

bool is_on_unless_false(const ModelConfig& settings, std::string_view key) {
  return !settings.has(key) || settings.flag(key, true);
}

std::string describe_setting(const Json& value) {
  constexpr size_t kMostShown = 60;
  const std::string text = JsonWriter().value(value).finish();
  return text.size() <= kMostShown ? "set to " + text : "set";
}

}  // namespace kconv
