#include "verify/keyless_settings.h"

#include <algorithm>
#include <set>

#include "convert/models/architecture.h"
#include "convert/sources/settings_keys.h"
#include "formats/io/path.h"
#include "formats/json_writer.h"
#include "formats/vocabulary/tokenizer_settings.h"
#include "formats/vocabulary/vocabulary.h"
#include "quant/error.h"
#include "verify/meaning.h"

namespace kconv {
namespace {

// With their defaults.
constexpr std::array<std::pair<std::string_view, bool>, 3> kFoldedSettings{
    {{"rope_interleave", true},
     {"scale_attn_weights", true},
     {"scale_attn_by_inverse_layer_idx", false}}};

// These have keys, or do not change the text.
constexpr std::string_view kOtherGenerationKeys =
    "_from_model_config bos_token_id cache_implementation eos_token_id min_p output_attentions "
    "output_hidden_states pad_token_id repetition_penalty suppress_tokens temperature top_k top_p "
    "transformers_version use_cache";

const std::string& dtype_in(const Json& config) {
  return config[config["dtype"].is_null() ? "torch_dtype" : "dtype"].text();
}

// The key for want of which transformers could not load the model, or nothing. It has no class of
// its own for Kimi's types.
std::string_view unloadable_key(const Checkpoint& checkpoint) {
  const Json& config = checkpoint.config();
  const std::string& type = config["model_type"].text();
  if (type.empty()) return "model_type";
  if (type == "kimi_k2" && config["auto_map"].is_null()) return "auto_map";
  if (config["layer_types"].is_array() && config["num_hidden_layers"].count() &&
      config["num_hidden_layers"].count() != config["layer_types"].items().size()) {
    return "layer_types";
  }
  const std::string& entry = config["transformers_weights"].text();
  const auto is_entry = [&](const auto& input) { return input->name == entry; };
  if (!entry.empty() && std::ranges::none_of(checkpoint.inputs(), is_entry)) {
    return "transformers_weights";
  }
  const std::string& dtype = dtype_in(config);
  return dtype.starts_with("float8") || dtype.find("int") != std::string::npos ? "dtype" : "";
}

// Whether the config has transformers load floats in a type that none of them is stored in.
bool casts_weights(const Checkpoint& checkpoint) {
  const std::string& dtype = dtype_in(checkpoint.config());
  if (dtype != "bfloat16" && dtype != "float16") return false;
  return std::ranges::none_of(checkpoint.tensors(), [&](const StoredTensor& tensor) {
    return tensor.dtype->name == (dtype == "float16" ? "F16" : "BF16");
  });
}

std::string tokenizer_class_of(const Checkpoint& checkpoint) {
  try {
    return std::string(tokenizer_class(read_tokenizer_settings(checkpoint), checkpoint.config()));
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
    return "";  // the comparison of the files reports it
  }
}

}  // namespace

void compare_loading_settings(const Checkpoint& checkpoint, const Checkpoint& source,
                              Verdict& verdict) {
  const std::string path = join_path(checkpoint.folder(), kConfigName);
  const Json& own = checkpoint.config();
  const Json& expected = source.config();
  const auto rotation_of = [](const Checkpoint& side) {
    return JsonWriter().value(side.companion_json(kHadamardName)).finish();
  };
  if (rotation_of(checkpoint) != rotation_of(source)) {
    verdict.problems.push_back(problem_with(ProblemKind::kDiffers,
                                            join_path(checkpoint.folder(), kHadamardName),
                                            "is not as in the source"));
  }
  const std::string_view lost = unloadable_key(checkpoint);
  if (!lost.empty() && unloadable_key(source).empty()) {
    verdict.problems.push_back(key_problem(ProblemKind::kDiffers, path, lost,
                                           "is not the source's, so the model does not load"));
  }
  const auto compare = [&](std::string_view key, const std::string& found,
                           const std::string& given) {
    if (found == given || key == lost) return;
    verdict.warnings.push_back(
        fmt::format(R"({}: key "{}" is "{}", but "{}" in the source)", path, key, found, given));
  };
  const auto class_in = [](const Json& config) {
    const std::span<const Json> names = config["architectures"].items();
    return names.empty() ? "" : names.front().text();
  };
  compare("architectures", class_in(own), class_in(expected));
  // No forward pass of a Llama follows the first, but the cache of transformers' generate() does.
  for (const char* key : {"sliding_window", "attn_implementation"}) {
    if (own["model_type"].text() == "llama" && !own[key].is_null()) {
      compare(key, own[key].text(), expected[key].text());
    }
  }
  if (casts_weights(checkpoint)) compare("dtype", dtype_in(own), dtype_in(expected));
  // For a type that it knows, transformers has code of its own, and drops the key when it saves.
  if (find_architecture(config_of(source)) == nullptr || !own["auto_map"].is_null()) {
    compare("auto_map", own["auto_map"]["AutoModelForCausalLM"].text(),
            expected["auto_map"]["AutoModelForCausalLM"].text());
  }
  // With no class, tokenizer.json is taken as it is, and that is compared.
  if (const std::string kind = tokenizer_class_of(checkpoint); !kind.empty()) {
    compare("tokenizer_class", kind, tokenizer_class_of(source));
  }
}

void compare_folded_settings(const Checkpoint& checkpoint, const Checkpoint& source,
                             Verdict& verdict) {
  const ModelConfig own = config_of(checkpoint);
  const ModelConfig expected = config_of(source);
  for (const auto& [key, usual] : kFoldedSettings) {
    if (own[key].boolean().value_or(usual) == expected[key].boolean().value_or(usual)) continue;
    verdict.problems.push_back(key_problem(ProblemKind::kDiffers,
                                           join_path(checkpoint.folder(), kConfigName), key,
                                           "differs from the source's"));
  }
}

void compare_spare_tokens(const Checkpoint& checkpoint, const Checkpoint& source, uint64_t rows,
                          Verdict& verdict) {
  const auto spare_in = [&](const Checkpoint& side) {
    constexpr uint64_t kMostSpare = 4096;
    const Vocabulary vocabulary = read_vocabulary(side, rows + kMostSpare);
    std::set<std::string> tokens;
    for (size_t id = rows; id < vocabulary.tokens.size(); ++id) {
      if (vocabulary.types[id] != kUnusedToken) tokens.insert(vocabulary.tokens[id]);
    }
    return tokens;
  };
  std::set<std::string> own = spare_in(checkpoint);
  if (own.empty()) return;
  for (const std::string& token : spare_in(source)) own.erase(token);
  if (own.empty()) return;
  verdict.problems.push_back(problem_with(
      ProblemKind::kDiffers, checkpoint.folder(),
      fmt::format("adds the token \"{}\", for which its embedding has no row", *own.begin())));
}

void compare_generation_settings(const Checkpoint& checkpoint, const Checkpoint& source,
                                 Verdict& verdict) {
  constexpr std::string_view kName = "generation_config.json";
  const Json own = checkpoint.companion_json(kName);
  const Json expected = source.companion_json(kName);
  std::set<std::string> keys(own.keys().begin(), own.keys().end());
  keys.insert(expected.keys().begin(), expected.keys().end());
  for (const std::string& key : keys) {
    // Older checkpoints have them in the config.
    const auto value_in = [&](const Json& settings, const Checkpoint& side) {
      const Json& value = (settings.is_null() ? side.config() : settings)[key];
      if (const std::optional<double> number = value.number()) return std::to_string(*number);
      return value.boolean() == false ? "null" : JsonWriter().value(value).finish();
    };
    if (is_among(key, kOtherGenerationKeys) ||
        value_in(own, checkpoint) == value_in(expected, source)) {
      continue;
    }
    verdict.warnings.push_back(fmt::format("{}: key \"{}\" differs from the source's",
                                           join_path(checkpoint.folder(), kName), key));
  }
}

}  // namespace kconv
