#include "convert/sources/quantization.h"

#include <algorithm>
#include <array>
#include <set>

#include "convert/graph/leaves.h"
#include "convert/graph/transforms.h"
#include "convert/sources/conv1d.h"
#include "convert/text.h"
#include "formats/io/path.h"
#include "formats/letter_case.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::array kSourceEncodings{&kCompressedTensors, &kFp8,    &kMxfp8, &kFbgemmFp8,
                                      &kModelOpt,          &kGptOss, &kGptq,  &kAwq,
                                      &kAutoRound};

constexpr auto kActivationEndings = std::to_array<std::string_view>({".input_scale",
                                                                     ".input_zero_point",
                                                                     ".input_global_scale",
                                                                     ".input_scale_ub",
                                                                     ".output_scale",
                                                                     ".output_zero_point",
                                                                     ".output_global_scale",
                                                                     ".activation_scale",
                                                                     ".q_scale",
                                                                     ".k_scale",
                                                                     ".v_scale",
                                                                     ".kv_scale",
                                                                     ".q_zero_point",
                                                                     ".k_zero_point",
                                                                     ".v_zero_point",
                                                                     ".prob_scale",
                                                                     ".k_proj.k_bias",
                                                                     ".v_proj.v_bias",
                                                                     "_proj_input_scale",
                                                                     "_proj_activation_scale"});

constexpr auto kPartEndings = std::to_array<std::string_view>(
    {"weight_packed", "weight_scale", "_scale_inv", "weight_scale_2", "weight_global_scale",
     "weight_zero_point", ".weight_g_idx", ".qweight", ".qzeros", ".g_idx", "_proj_blocks",
     "_proj_scales", "_weight.blocks", ".absmax", ".quant_map", ".SCB", "pre_quant_scale"});

bool ends_with_any(std::string_view name, std::span<const std::string_view> endings) {
  return std::ranges::any_of(endings,
                             [&](std::string_view ending) { return name.ends_with(ending); });
}

// Going by the tensor alone.
bool is_quantized_part(const StoredTensor& tensor) {
  const bool is_weight = tensor.name.ends_with(".weight") || tensor.name.ends_with("_proj");
  return (is_weight && (tensor.dtype->bits <= 8 || has_dtype(tensor, "I32 U32"))) ||
         ends_with_any(tensor.name, kPartEndings);
}

// `usual` is taken if the settings name no method.
std::string method_of(const ModelConfig& settings, std::string_view usual) {
  std::string method = lower_case(settings.text("quant_method", usual));
  if (method == "intel/auto-round") return std::string(kAutoRound.quant_method);
  if (is_among(method, "modelopt_fp4 modelopt_fp8")) return std::string(kModelOpt.quant_method);
  if (!method.empty()) return method;
  if (settings.has("sparsity_config")) return std::string(kCompressedTensors.quant_method);
  if (settings.has("load_in_4bit") || settings.has("load_in_8bit")) return "bitsandbytes";
  return std::string(settings.has("quant_algo") ? kModelOpt.quant_method : "");
}

const SourceEncoding& encoding_for(const ModelConfig& settings, std::string_view usual = "") {
  const std::string method = method_of(settings, usual);
  std::string known;
  for (const SourceEncoding* encoding : kSourceEncodings) {
    if (encoding->quant_method == method) return *encoding;
    known += fmt::format(", {}", encoding->quant_method);
  }
  fail_input(
      "{}: {} is not supported; use the model's BF16 release, or one quantized with any of{}",
      settings.origin(),
      method.empty() ? "quantization with no \"quant_method\", such as MLX's,"
                     : fmt::format("the quantization method \"{}\"", method),
      known.substr(1));
}

struct QuantizationSettings {
  Json json;
  std::string origin;
  std::string_view usual_method;

  ModelConfig config() const { return {json, origin}; }
  std::string method() const { return method_of(config(), usual_method); }
};

// The config's first, and then those of the files that quantizers write beside it.
std::vector<QuantizationSettings> all_settings(const Checkpoint& checkpoint) {
  std::vector<QuantizationSettings> all;
  const auto add = [&](const Json& json, const std::string& origin, std::string_view method) {
    if (json["quantization"].is_object()) {
      all.push_back({json["quantization"], origin, kModelOpt.quant_method});
    } else if (!json.keys().empty() || !json.text().empty()) {
      all.push_back({json, origin, method});
    }
  };
  add(quantization_config(checkpoint.config()), join_path(checkpoint.folder(), kConfigName), "");
  for (const SourceEncoding* encoding : kSourceEncodings) {
    if (const InputFile* input = checkpoint.companion(encoding->settings_file)) {
      add(checkpoint.companion_json(input->name), input->path, encoding->quant_method);
    }
  }
  return all;
}

// transformers reads the config and GPTQModel its own file, so a key in either may matter. Where
// both have one the config's counts, unless the shapes could not show that it is the wrong one.
void add_missing_keys(const QuantizationSettings& other, QuantizationSettings& settings) {
  for (const std::string& key : other.json.keys()) {
    const Json& value = other.json[key];
    if (settings.json[key].is_null()) {
      settings.json.append(key, value);
    } else if (key == "checkpoint_format" && !value.is_null() &&
               lower_case(value.text()) != lower_case(settings.json[key].text())) {
      fail_input("{}: has \"{}\" {}, but {} has it {}; correct the one that is wrong", other.origin,
                 key, describe_setting(value), settings.origin,
                 describe_setting(settings.json[key]));
    }
  }
}

// ModelOpt and AutoRound pack a Conv1D as a linear layer, and compressed-tensors itself as it lies.
// A bias has one value for each output, so it tells which, unless the layer is square.
void turn_conv1d_back(bool is_usually_linear, Claims& claims) {
  bool is_linear = is_usually_linear;
  std::vector<Weight*> layers;
  for (Weight& weight : claims.packed) {
    const std::string module = stem_of(weight.name, ".weight");
    if (!has_conv1d_name(module.substr(0, module.rfind(".base_layer")))) continue;
    if (!uses_conv1d(claims.checkpoint.config(), module)) continue;
    layers.push_back(&weight);
    const StoredTensor* bias = claims.checkpoint.find(module + ".bias");
    if (bias != nullptr && weight.tensor->rows() != weight.tensor->columns()) {
      is_linear = element_count(bias->shape) == weight.tensor->rows();
    }
  }
  if (!is_linear) return;
  for (Weight* weight : layers) {
    weight->tensor = transpose(weight->tensor);
    weight->scales = nullptr;
  }
}

// A model that was unpacked, as for a merge of a QLoRA adapter, often keeps its settings. Other
// methods than these may act on floats as they run.
bool is_stale(const QuantizationSettings& settings, const Checkpoint& checkpoint) {
  if (std::ranges::any_of(checkpoint.tensors(), is_quantized_part)) return false;
  if (settings.method() == "bitsandbytes") return true;
  const auto is_plain = [](const StoredTensor& tensor) {
    return has_dtype(tensor, "float") && !ends_with_any(tensor.name, kActivationEndings) &&
           !tensor.name.ends_with(".scales");
  };
  const bool is_beside_config = quantization_config(checkpoint.config()).keys().empty();
  return (is_beside_config || is_among(settings.method(), "exl2 exl3")) &&
         std::ranges::all_of(checkpoint.tensors(), is_plain);
}

void claim_described(std::vector<QuantizationSettings> all, Claims& claims) {
  QuantizationSettings& settings = all.front();
  if (is_stale(settings, claims.checkpoint)) return;
  const SourceEncoding& encoding = encoding_for(settings.config(), settings.usual_method);
  for (const QuantizationSettings& other : all) {
    if (other.method() != encoding.quant_method) continue;
    expect_known_keys(other.config(), encoding.keys);
    if (&other != &settings) add_missing_keys(other, settings);
  }
  encoding.claim(settings.config(), claims);
  turn_conv1d_back(&encoding == &kModelOpt, claims);
  for (const StoredTensor& tensor : claims.checkpoint.tensors()) {
    if (!ends_with_any(tensor.name, kActivationEndings)) continue;
    claims.drop(tensor, "activation quantization");
  }
}

std::string_view module_of(std::string_view name) { return name.substr(0, name.rfind('.')); }

// Passing such a tensor through would give a model that loads and is wrong. In a quantized model
// that is also any of a byte or less, and whatever a packed module has besides its own parts.
void refuse_left_over(const Claims& claims, bool is_described) {
  std::vector<const StoredTensor*> others;
  std::set<std::string_view> other_modules;
  for (const StoredTensor& tensor : claims.checkpoint.tensors()) {
    if (claims.is_claimed(tensor)) continue;
    // Old attention masks are bytes under the name of a bias. DeepSeek V4's routers have a table.
    if (tensor.name.ends_with("bias") || tensor.name.ends_with(".tid2eid")) continue;
    const bool is_narrow = tensor.dtype->bits <= 8 && !has_dtype(tensor, "BOOL");
    if (!is_described && is_quantized_part(tensor) && has_dtype(tensor, "F8_E4M3 F8_E5M2")) {
      fail_input(
          "{} is FP8, and config.json has no quantization_config; use the model's own config or, "
          "if its weights were only cast to FP8, save them in BF16",
          origin_of(tensor.name, tensor.data));
    }
    if (is_quantized_part(tensor) || (is_described && is_narrow)) {
      fail_input(
          "{} ({}) is part of a quantized module that is incomplete or that config.json does "
          "not describe; download the whole model, with its own config",
          origin_of(tensor.name, tensor.data), tensor.dtype->name);
    }
    if (claims.packed.empty() || contains(tensor.name, ".lora_") ||
        tensor.data.input == claims.checkpoint.adapter()) {
      continue;
    }
    others.push_back(&tensor);
    other_modules.insert(module_of(tensor.name));
  }
  for (const Weight& weight : claims.packed) {
    const std::string_view module = module_of(weight.name);
    if (!weight.name.ends_with(".weight") || !other_modules.contains(module)) continue;
    refuse_feature(**std::ranges::find(others, module,
                                       [](const StoredTensor* t) { return module_of(t->name); }),
                   "is an unknown part of a quantized module");
  }
}

}  // namespace

std::span<const SourceEncoding* const> all_source_encodings() { return kSourceEncodings; }

bool is_for_activations(std::string_view name) { return ends_with_any(name, kActivationEndings); }

bool is_int8_variant(const Checkpoint& checkpoint) {
  const auto is_so_named = [](const InputFile* shard) { return contains(shard->name, ".int8"); };
  return std::ranges::any_of(checkpoint.shards(), is_so_named) && all_settings(checkpoint).empty();
}

void claim_quantized(Claims& claims) {
  std::vector<QuantizationSettings> all = all_settings(claims.checkpoint);
  const bool is_described = !all.empty();
  if (is_described) {
    claim_described(std::move(all), claims);
  } else if (is_int8_variant(claims.checkpoint)) {
    claim_int8_variant(claims);
  }
  refuse_left_over(claims, is_described);
}

const Json& quantization_config(const Json& config) {
  for (const Json* place :
       {&config["quantization_config"], &config["text_config"]["quantization_config"]}) {
    if (!place->is_null()) return *place;
  }
  return config["compression_config"];
}

uint64_t packed_module_bytes(const Json& config, const std::string& origin, uint64_t weights) {
  const ModelConfig settings(quantization_config(config), origin);
  const SourceEncoding* encoding = settings.json().is_null() ? nullptr : &encoding_for(settings);
  if (encoding == nullptr || encoding->module_bytes == nullptr) {
    fail_input(
        "{}: has {}, and expert files hold compressed-tensors' packed weights; use the model's "
        "INT4 or MXFP4 release, or \"kconv quantize\"",
        origin,
        encoding == nullptr
            ? "no quantization_config"
            : fmt::format("the quantization method \"{}\"", encoding->quant_method));
  }
  const bool is_f32 =
      config["dtype"].text() == "float32" || config["torch_dtype"].text() == "float32";
  return encoding->module_bytes(settings, is_f32 ? kF32 : kBF16, weights);
}

}  // namespace kconv
