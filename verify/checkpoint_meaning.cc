#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <set>

#include "convert/models/labels.h"
#include "convert/text.h"
#include "formats/io/path.h"
#include "formats/limits.h"
#include "formats/vocabulary/plain_text.h"
#include "quant/error.h"
#include "verify/activation_scales.h"
#include "verify/decoders.h"
#include "verify/keyless_settings.h"
#include "verify/meaning.h"
#include "verify/packed_modules.h"
#include "verify/values.h"

namespace kconv {
namespace {

// What differs between two savings of one model.
constexpr auto kStorageKeys = std::to_array<std::string_view>(
    {"_name_or_path", "architectures", "auto_map", "compression_config", "dtype", "expert_dtype",
     "quantization_config", "torch_dtype", "transformers_version", "transformers_weights",
     "unsloth_version", "use_cache"});

// Parts of the names of the files that decide how a text is cut, and of those that publishers
// change on purpose.
constexpr auto kTokenizerFiles = std::to_array<std::string_view>(
    {"token", "vocab", "merges.txt", "dict.txt", ".model", ".spm", ".bpe", "bpe.codes"});
constexpr auto kChoiceFiles =
    std::to_array<std::string_view>({"chat_template", "generation_config", "special_tokens_map"});
// Of the others that a loader acts on: code, a processor's settings, and the modules of
// sentence-transformers.
constexpr auto kLoadedFiles = std::to_array<std::string_view>(
    {".py", "processor_config", "modules.json", "embedding_config", "sentence_", "/"});
// Parts of the names of a config's keys for a vision tower and its projector.
constexpr auto kVisionKeys =
    std::to_array<std::string_view>({"vision", "image", "video", "media", "projection"});

// The weights that transformers ties to an embedding, and the embeddings.
constexpr auto kTiedEndings = std::to_array<std::string_view>(
    {"head.weight", "decoder.weight", "coder.embed_tokens.weight", "embed_out.weight",
     "lm_loss.weight", "output_projection.weight", "proj_out.weight", "vocab_projector.weight"});
constexpr auto kEmbeddingEndings = std::to_array<std::string_view>(
    {"embed_tokens.weight", "wte.weight", "shared.weight", "embed_in.weight", ".embeddings.weight",
     "word_embeddings.weight", "word_embedding.weight", "tok_embeddings.weight",
     "tokens_embed.weight", "transformer.w.weight"});
// Its other ties in language models: a part of the copy's name, and what the original has there.
constexpr auto kTiedParts = std::to_array<std::pair<std::string_view, std::string_view>>(
    {{".decoder.bias", ".bias"},
     {"lm_head.bias", "lm_head.decoder.bias"},
     {"lm_head.out_proj.", "model.decoder.embed_tokens."},
     {"lm_head.out_proj.", "model.encoder.embed_tokens."},
     {"lm_head.out_proj.", "model.encoder.text_model.embed_tokens."},
     {"decoder.embed_tokens.eoi", "encoder.embed_tokens.eoi"},
     {"decoder.embed_tokens.eoi", "encoder.text_model.embed_tokens.eoi"},
     {"encoder.language_model.", "decoder."},
     {"encoder.word_embeddings.", "word_embeddings."},
     {"decoder.word_embeddings.", "word_embeddings."},
     {"entity_predictions.decoder.", "luke.entity_embeddings.entity_embeddings."},
     {"output.", "git.embeddings.word_embeddings."},
     {"pred_layer.proj.", "transformer.embeddings."},
     {"model.local_encoder.embed_tokens.", "lm_head."}});

// A checkpoint in GGUF's terms, as far as kconv can read it.
struct Description {
  std::optional<Model> model;
  Vocabulary vocabulary;
  bool has_vocabulary = false;
  std::string failure;

  explicit Description(const Weights& weights) {
    try {
      Model& built = model.emplace(build_model(weights));
      vocabulary = read_vocabulary(weights.checkpoint(), built.find("token_embd.weight")->rows());
      define_template_tokens(weights.checkpoint(), vocabulary);
      write_vocabulary(vocabulary, built.metadata);
      write_labels(weights.checkpoint(), built.metadata);
      has_vocabulary = true;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kInput) throw;
      failure = error.what();
    }
  }
};

// Whether the merges of `listed` are every way to make a piece of `scored`, in the order of its
// scores. transformers saves a tokenizer.model so.
bool spells_out(const Vocabulary& listed, const Vocabulary& scored) {
  if (!listed.is_sentence_piece() || listed.merges.empty() || !scored.is_sentence_piece() ||
      !scored.merges.empty()) {
    return false;
  }
  std::map<std::string_view, float> scores;
  for (size_t id = 0; id < scored.tokens.size(); ++id) {
    if (scored.types[id] == kNormalToken) scores.emplace(scored.tokens[id], scored.scores[id]);
  }
  std::vector<float> order;
  for (const std::string& merge : listed.merges) {
    const auto made = scores.find(replace_all(merge, " ", ""));
    if (made != scores.end()) order.push_back(made->second);
  }
  const std::set<std::string_view> merges(listed.merges.begin(), listed.merges.end());
  for (const auto& [piece, score] : scores) {
    for (size_t cut = 1; cut < piece.size(); ++cut) {
      const std::string_view left = piece.substr(0, cut);
      const std::string_view right = piece.substr(cut);
      if (scores.contains(left) && scores.contains(right) &&
          !merges.contains(fmt::format("{} {}", left, right))) {
        return false;
      }
    }
  }
  return std::ranges::is_sorted(order, std::greater());
}

GgufMetadata without_ranks(GgufMetadata keys) {
  keys.remove_if([](std::string_view key) {
    return key == "tokenizer.ggml.scores" || key == "kconv.tokenizer.merges";
  });
  return keys;
}

bool is_same_json(const Json& a, const Json& b) {
  if (a.number() && b.number()) return a.number() == b.number();
  return a.kind() == b.kind() && a.text() == b.text() &&
         std::ranges::equal(a.items(), b.items(), is_same_json);
}

// The head's values then decide, and they are compared. T5's tie also scales its output.
bool may_untie(const Checkpoint& checkpoint) {
  return checkpoint.config()["is_encoder_decoder"].boolean() != true &&
         std::ranges::any_of(checkpoint.tensors(), [](const StoredTensor& tensor) {
           const std::string name = replace_all(tensor.name, "weight_packed", "weight");
           return name.ends_with("lm_head.weight") || name == "embed_out.weight";
         });
}

struct ConfigRules {
  bool allows_untying = false;
  bool has_one_version = false;  // of transformers saved both
};

// transformers 5 gathers in one object what version 4 has in several keys.
const Json& setting_of(const Json& config, const std::string& key) {
  if (!config[key].is_null()) return config[key];
  return key == "rope_scaling" ? config["rope_parameters"] : config["rope_parameters"][key];
}

// Without the class's defaults, a key that only one config has may or may not matter. Only another
// version of transformers has a reason to drop a setting, or to fill in a null. Any `parts` choose
// the keys, by their names.
void compare_configs(const Json& found, const Json& expected, const std::string& prefix,
                     const std::string& path, ConfigRules rules, Verdict& verdict,
                     std::span<const std::string_view> parts = {}) {
  std::set<std::string> keys(found.keys().begin(), found.keys().end());
  keys.insert(expected.keys().begin(), expected.keys().end());
  for (const std::string& key : keys) {
    const auto is_in_key = [&](std::string_view part) { return contains(key, part); };
    if (!parts.empty() && std::ranges::none_of(parts, is_in_key)) continue;
    if (std::ranges::count(kStorageKeys, key) != 0) continue;
    if (rules.allows_untying && key == "tie_word_embeddings" && found[key].boolean() == false) {
      continue;
    }
    if (found[key].is_null() && expected[key].is_null()) continue;
    const Json& own = setting_of(found, key);
    const Json& given = setting_of(expected, key);
    const bool is_weighty = rules.has_one_version && !key.ends_with("_id") && !key.starts_with('_');
    const bool is_in_both =
        std::ranges::count(found.keys(), key) != 0 && std::ranges::count(expected.keys(), key) != 0;
    if (own.is_object() && given.is_object()) {
      compare_configs(own, given, prefix + key + '.', path, rules, verdict);
    } else if (is_weighty && !is_in_both && own.is_null()) {
      verdict.problems.push_back(
          key_problem(ProblemKind::kUnchecked, path, prefix + key,
                      "is only in the source, and its default is not known"));
    } else if (own.is_null() != given.is_null() && !(is_weighty && is_in_both)) {
      verdict.warnings.push_back(fmt::format("{}: key \"{}{}\" is only {}", path, prefix, key,
                                             own.is_null() ? "in the source" : "here"));
    } else if (!is_same_json(own, given)) {
      verdict.problems.push_back(
          key_problem(ProblemKind::kDiffers, path, prefix + key, "differs from the source's"));
    }
  }
}

bool is_module_config(std::string_view name) { return name.ends_with("/config.json"); }

// Empty unless it is a loader's settings, and not whole.
std::string damage_in(const InputFile& input) {
  if (!is_loaded_companion(input.name) || !input.name.ends_with("config.json")) return "";
  try {
    expect_json_object(kJsonFileLimit, input);
    return "";
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
    return error.what();
  }
}

// A copy that was saved again may differ and mean the same. A vocabulary's keys stand for the
// tokenizer's files and the publisher's choices.
void compare_companions(const Checkpoint& checkpoint, const Checkpoint& source, bool has_vocabulary,
                        Verdict& verdict) {
  std::set<std::string> names;
  for (const Checkpoint* side : {&checkpoint, &source}) {
    for (const InputFile* input : side->companions()) names.insert(input->name);
  }
  for (const std::string& name : names) {
    const auto is_in_name = [&](std::string_view part) { return contains(name, part); };
    const bool is_choice = std::ranges::any_of(kChoiceFiles, is_in_name);
    if (is_choice && has_vocabulary) continue;
    const bool cuts_text =
        !is_choice && !has_vocabulary && std::ranges::any_of(kTokenizerFiles, is_in_name);
    if (!is_choice && !cuts_text && std::ranges::none_of(kLoadedFiles, is_in_name)) continue;
    const std::string path = join_path(checkpoint.folder(), name);
    const InputFile* found = checkpoint.companion(name);
    const InputFile* expected = source.companion(name);
    // A tokenizer.json takes the place of the older files.
    if (found == nullptr && cuts_text &&
        (name == "tokenizer_config.json" || checkpoint.companion("tokenizer.json") == nullptr)) {
      verdict.problems.push_back(
          problem_with(ProblemKind::kMissing, path, "is in the source, but not here"));
      continue;
    }
    if (found == nullptr || expected == nullptr) {
      verdict.warnings.push_back(
          fmt::format("{}: is only {}", path, found == nullptr ? "in the source" : "here"));
      continue;
    }
    if (read_whole(*found->file) == read_whole(*expected->file)) continue;
    if (const std::string damage = damage_in(*found); !damage.empty()) {
      verdict.problems.push_back({ProblemKind::kMalformed, path, damage});
    } else if (cuts_text) {
      verdict.problems.push_back(problem_with(
          ProblemKind::kUnchecked, path,
          "differs from the source's, and kconv cannot tell whether it cuts texts alike"));
    } else if (!is_module_config(name)) {
      verdict.warnings.push_back(path + ": differs from the source's");
    }
  }
}

void compare_module_configs(const Checkpoint& checkpoint, const Checkpoint& source,
                            Verdict& verdict) {
  for (const InputFile* input : checkpoint.companions()) {
    if (!is_module_config(input->name) || source.companion(input->name) == nullptr) continue;
    compare_configs(checkpoint.companion_json(input->name), source.companion_json(input->name), "",
                    input->path, {}, verdict);
  }
}

// Llama 3's scaling, and some ramps of YaRN, give a tensor in place of keys.
std::vector<float> rope_divisors(const Model& model) {
  const TensorPtr divisors = model.find("rope_freqs.weight");
  return divisors ? fetch_values(*divisors, divisors->whole()) : std::vector<float>();
}

void compare_descriptions(const Checkpoint& checkpoint, const Description& own,
                          const Checkpoint& source, const Description& expected, Choices choices,
                          Verdict& verdict) {
  if ((expected.model && !own.model) || (expected.has_vocabulary && !own.has_vocabulary)) {
    verdict.problems.push_back({ProblemKind::kMalformed, checkpoint.folder(), own.failure});
    return;
  }
  const std::string config = join_path(checkpoint.folder(), kConfigName);
  if (own.model && expected.model && own.has_vocabulary == expected.has_vocabulary) {
    const bool ranks_alike = spells_out(own.vocabulary, expected.vocabulary) ||
                             spells_out(expected.vocabulary, own.vocabulary);
    const auto keys_of = [&](const Model& model) {
      return ranks_alike ? without_ranks(model.metadata) : model.metadata;
    };
    compare_keys(keys_of(*own.model), keys_of(*expected.model), KeysOf::kCheckpoint, choices,
                 verdict);
    if (rope_divisors(*own.model) != rope_divisors(*expected.model)) {
      verdict.problems.push_back(key_problem(
          ProblemKind::kDiffers, config,
          checkpoint.config()["rope_parameters"].is_null() ? "rope_scaling" : "rope_parameters",
          "does not give the source's frequencies"));
    }
    compare_configs(checkpoint.config(), source.config(), "", config, {}, verdict, kVisionKeys);
    compare_folded_settings(checkpoint, source, verdict);
    if (own.has_vocabulary) {
      compare_decoders(checkpoint, source, verdict);
      compare_spare_tokens(checkpoint, source, own.vocabulary.tokens.size(), verdict);
      compare_generation_settings(checkpoint, source, verdict);
    }
    const auto has_stray_padding = [](const Checkpoint& side) {
      const ModelConfig settings = config_of(side);
      return settings["pad_token_id"].number().value_or(0) >=
             settings["vocab_size"].number().value_or(INFINITY);
    };
    if (has_stray_padding(checkpoint) && !has_stray_padding(source)) {
      verdict.problems.push_back(key_problem(ProblemKind::kDiffers, config, "pad_token_id",
                                             "is beyond the embedding, so it does not load"));
    }
  } else {
    const bool has_one_version = is_same_json(checkpoint.config()["transformers_version"],
                                              source.config()["transformers_version"]);
    compare_configs(checkpoint.config(), source.config(), "", config,
                    {may_untie(checkpoint), has_one_version}, verdict);
  }
  compare_companions(checkpoint, source, expected.has_vocabulary, verdict);
  // No key names a reranker's two tokens.
  if (!expected.has_vocabulary || (expected.model && expected.model->find("cls.output.weight"))) {
    compare_module_configs(checkpoint, source, verdict);
  }
}

// Exporters add and drop these: RoPE's frequencies, positions, attention masks, and biases of
// zeros.
bool is_idle(const Weight& weight) {
  const std::string& name = weight.name;
  for (const char* ending : {"inv_freq", ".cos_cached", ".sin_cached", ".position_ids",
                             ".masked_bias", ".causal_mask"}) {
    if (name.ends_with(ending)) return true;
  }
  if (!name.ends_with(".bias")) return false;
  return weight.shape().size() > 1 ||
         (weight.is_numeric() &&
          std::ranges::all_of(fetch_values(*weight.tensor, weight.tensor->whole()),
                              [](float value) { return value == 0; }));
}

// transformers then gives a head that is not stored random weights.
bool is_untied(const Json& config) {
  const auto says_so = [](const Json& level) {
    return level["tie_word_embeddings"].boolean() == false;
  };
  return says_so(config) && (config["text_config"].is_null() || says_so(config["text_config"]));
}

// A tied weight may be stored or not. Null for any other.
const Weight* original_of(const Weight& copy, const Weights& others) {
  const auto is_named = [](const Weight& weight, std::span<const std::string_view> endings) {
    return std::ranges::any_of(
        endings, [&](std::string_view ending) { return weight.name.ends_with(ending); });
  };
  // T5 shares its embedding whatever the config says.
  if (is_untied(others.checkpoint().config()) &&
      !copy.name.ends_with("coder.embed_tokens.weight")) {
    return nullptr;
  }
  for (const auto& [part, replacement] : kTiedParts) {
    if (!contains(copy.name, part)) continue;
    if (const Weight* original = others.find(replace_all(copy.name, part, replacement))) {
      return original;
    }
  }
  // A layer for multi-token prediction has a copy of the head, and not of the embedding.
  if (!is_named(copy, kTiedEndings) || contains(copy.name, ".shared_head.")) return nullptr;
  const Weight* embedding = nullptr;
  for (const Weight& weight : others.all()) {
    if (!is_named(weight, kEmbeddingEndings) || weight.shape() != copy.shape()) continue;
    // Where an encoder and a decoder have one each, the head is tied to the decoder's.
    if (embedding == nullptr || contains(embedding->name, "encoder.")) embedding = &weight;
  }
  return embedding;
}

// A model with a head gives its body a name, and transformers loads a checkpoint with or without.
const Weight* namesake_of(const Weight& weight, const Weights& own, const Weights& others) {
  if (const Weight* same = others.find(weight.name)) return same;
  for (const std::string& body : {std::string("model."), std::string("transformer."),
                                  own.checkpoint().config()["model_type"].text() + '.'}) {
    const std::string name =
        weight.name.starts_with(body) ? weight.name.substr(body.size()) : body + weight.name;
    if (own.find(name) == nullptr && others.find(name) != nullptr) return others.find(name);
  }
  return nullptr;
}

// Some of a checkpoint's weights, and which of them a model's tensors are made of.
class WeightSet {
 public:
  void add(const Weight& weight) {
    const Extent& data = weight.stored->data;
    places_.emplace(std::pair(data.input, data.end_bytes()), weights_.size());
    weights_.emplace_back(&weight, false);
  }
  bool empty() const { return weights_.empty(); }

  // Gives one of those that `tensor` is made of, or null. All of them count as used.
  const Weight* use(const Tensor& tensor) {
    std::vector<Extent> reads;
    tensor.list_reads(tensor.whole(), reads);
    const Weight* first = nullptr;
    for (const Extent& read : reads) {
      const auto place = places_.upper_bound({read.input, read.offset_bytes});
      if (place == places_.end()) continue;
      auto& [weight, is_used] = weights_[place->second];
      const Extent& data = weight->stored->data;
      if (data.input != read.input || data.offset_bytes > read.offset_bytes) continue;
      is_used = true;
      if (first == nullptr) first = weight;
    }
    return first;
  }

  std::vector<const Weight*> unused() const {
    std::vector<const Weight*> unused;
    for (const auto& [weight, is_used] : weights_) {
      if (!is_used) unused.push_back(weight);
    }
    return unused;
  }

 private:
  std::vector<std::pair<const Weight*, bool>> weights_;             // and whether each is used
  std::map<std::pair<const InputFile*, uint64_t>, size_t> places_;  // by where their bytes end
};

// Pairs by their places in the model the weights that are stored otherwise, as fused experts are.
void pair_by_role(const Weights& found, const Model& model, const Model& expected,
                  WeightSet& strays, WeightSet& missing, std::vector<TensorPair>& pairs,
                  Verdict& verdict) {
  WeightSet all;
  for (const Weight& weight : found.all()) all.add(weight);
  for (const auto& [name, tensor] : model.tensors) {
    const TensorPtr counterpart = expected.find(name);
    const Weight* own = strays.use(*tensor);
    if (counterpart && missing.use(*counterpart) != nullptr && own == nullptr) {
      own = all.use(*tensor);
    }
    if (own == nullptr) continue;
    const std::string& path = own->stored->data.input->path;
    if (counterpart) {
      pairs.push_back({name, path, tensor, counterpart, Tolerance::of(*own, *counterpart)});
    } else {
      verdict.problems.push_back(stray_tensor(path, own->name));
    }
  }
  for (const auto& [name, tensor] : expected.tensors) {
    if (const Weight* given = model.find(name) ? nullptr : missing.use(*tensor)) {
      verdict.problems.push_back(missing_tensor(found.checkpoint().folder(), given->name));
    }
  }
}

bool is_for_vision(std::string_view name) {
  return contains(name, "vision_tower.") || contains(name, "mm_projector.");
}

// The starts of the names of parts that transformers drops from any model, where `others` lacks the
// whole part: layers for multi-token prediction, and the keys and values of those layers of Gemma
// that use an earlier one's.
std::set<std::string> dropped_parts(const Weights& own, const Weights& others) {
  const ModelConfig config = config_of(own.checkpoint());
  const double shared = config["num_kv_shared_layers"].number().value_or(0);
  const double first_shared = config["num_hidden_layers"].number().value_or(INFINITY) - shared;
  std::set<std::string> starts;
  for (const Weight& weight : own.all()) {
    const std::string& name = weight.name;
    if (const size_t at = ('.' + name).find(".mtp"); at != std::string::npos) {
      starts.insert(name.substr(0, at) + "mtp");
    }
    const size_t layers = name.find("layers.");
    if (layers == std::string::npos || contains(name, "_tower.")) continue;
    if (name.ends_with(".eh_proj.weight")) starts.insert(stem_of(name, "eh_proj.weight"));
    const double layer = std::strtod(&name[name.find('.', layers) + 1], nullptr);
    if (shared > 0 && layer >= first_shared && name.ends_with(".self_attn.k_proj.weight")) {
      for (const char* role : {"k_", "v_"}) starts.insert(stem_of(name, "k_proj.weight") + role);
    }
  }
  std::erase_if(starts, [&](const std::string& start) {
    return std::ranges::any_of(
        others.all(), [&](const Weight& weight) { return weight.name.starts_with(start); });
  });
  return starts;
}

// A known model does without a value head too. A vision tower is outside what kconv builds, but is
// part of the model.
std::function<bool(const Weight&)> spares_among(const Weights& own, const Weights& others,
                                                bool is_known, Choices choices) {
  return [=, parts = dropped_parts(own, others)](const Weight& weight) {
    const auto is_start = [&](const std::string& start) { return weight.name.starts_with(start); };
    return choices == Choices::kFree &&
           (is_known ? !is_for_vision(weight.name) : std::ranges::any_of(parts, is_start));
  };
}

void report_unused(const WeightSet& side, const std::function<bool(const Weight&)>& is_spare,
                   const std::function<Problem(const Weight&)>& problem_for, Verdict& verdict) {
  std::vector<const Weight*> spare;
  for (const Weight* weight : side.unused()) {
    if (is_spare(*weight)) {
      spare.push_back(weight);
    } else {
      verdict.problems.push_back(problem_for(*weight));
    }
  }
  if (spare.empty()) return;
  verdict.warnings.push_back(fmt::format("{} ({} such in all), and the logits do not depend on it",
                                         problem_for(*spare.front()).message, spare.size()));
}

bool lacks_loadable_experts(const Weights& weights) {
  return quantization_config(weights.checkpoint().config()).is_null() &&
         std::ranges::any_of(weights.all(), &Weight::has_quantizers_layout);
}

// Their values are right, but transformers would put random ones in their place.
void report_unloadable_experts(const Weights& found, const Weights& given, Verdict& verdict) {
  if (!lacks_loadable_experts(found) || lacks_loadable_experts(given)) return;
  for (const Weight& weight : found.all()) {
    if (!weight.has_quantizers_layout) continue;
    verdict.problems.push_back(missing_tensor(found.checkpoint().folder(), weight.name));
  }
}

// vLLM and llama.cpp's converter choose the model's code by it. transformers goes by the model's
// type, and saves its own name for the class.
// AWQ and SmoothQuant move a scale for each channel from a layer's norms into its matrices, and
// leave the rest alone. The model is the same, but no weight shows that.
void explain_rescaling(const Weights& found, Verdict& verdict) {
  const auto is_error = [](const Problem& one) { return one.kind == ProblemKind::kLargeError; };
  const auto is_of_norm = [&](const Problem& one) {
    return is_error(one) && contains(one.tensor, "norm");
  };
  const auto is_outside_layers = [&](const Problem& one) {
    return is_error(one) && !contains(one.tensor, "layers.");
  };
  if (std::ranges::none_of(found.all(), &Weight::is_packed) ||
      std::ranges::none_of(verdict.problems, is_of_norm) ||
      std::ranges::any_of(verdict.problems, is_outside_layers)) {
    return;
  }
  const size_t count = std::erase_if(verdict.problems, is_error);
  verdict.problems.push_back(problem_with(
      ProblemKind::kUnchecked, found.checkpoint().folder(),
      fmt::format(
          "differs from the source in {}, norms among them, as a healthy model does after AWQ or "
          "SmoothQuant; judge it with \"krun compare\"",
          count_of(count, "tensor"))));
}

// Empty, with a problem, if its config cannot describe its tensors.
std::optional<Weights> weights_to_judge(const Checkpoint& checkpoint, Verdict& verdict) {
  try {
    return Weights(checkpoint);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
    verdict.problems.push_back({ProblemKind::kUnchecked, checkpoint.folder(), error.what()});
    return std::nullopt;
  }
}

}  // namespace

void compare_checkpoint(const Checkpoint& checkpoint, const Checkpoint& source, const Scope& scope,
                        const VerifyOptions& options, Verdict& verdict) {
  const Weights given(source);
  const std::optional<Weights> judged = weights_to_judge(checkpoint, verdict);
  if (!judged) return;
  const Weights& found = *judged;
  const Description own(found);
  const Description expected(given);
  compare_descriptions(checkpoint, own, source, expected, scope.choices, verdict);
  report_unloadable_experts(found, given, verdict);
  report_packing_mismatch(found, given, verdict);
  check_activation_scales(checkpoint, source, verdict);
  compare_loading_settings(checkpoint, source, verdict);

  std::vector<TensorPair> pairs;
  const auto add_pair = [&](const std::string& name, const Weight& weight, const Weight& other) {
    // transformers takes no other number of dimensions, though ggml would.
    if (!weight.shape().empty() && !other.shape().empty() &&
        weight.shape().size() != other.shape().size()) {
      verdict.problems.push_back(
          tensor_problem(ProblemKind::kOtherSource, weight.stored->data.input->path, name,
                         fmt::format("has the shape {}, but the source gives {}",
                                     to_string(weight.shape()), to_string(other.shape()))));
      return;
    }
    pairs.push_back({name, weight.stored->data.input->path, weight.tensor, other.tensor,
                     Tolerance::of(weight, *other.tensor)});
  };
  WeightSet strays;
  for (const Weight& weight : found.all()) {
    if (const Weight* counterpart = namesake_of(weight, found, given)) {
      if (scope.covers(weight.name)) add_pair(weight.name, weight, *counterpart);
    } else if (const Weight* original = original_of(weight, given)) {
      add_pair(weight.name, weight, *original);
    } else if (!is_idle(weight)) {
      strays.add(weight);
    }
  }
  WeightSet missing;
  for (const Weight& weight : given.all()) {
    if (namesake_of(weight, given, found) != nullptr || is_idle(weight)) continue;
    if (const Weight* original = original_of(weight, found)) {
      add_pair(weight.name, *original, weight);
    } else {
      missing.add(weight);
    }
  }
  if (own.model && expected.model && !(strays.empty() && missing.empty())) {
    pair_by_role(found, *own.model, *expected.model, strays, missing, pairs, verdict);
  }
  const bool is_known = own.model && expected.model;
  report_unused(
      strays, spares_among(found, given, is_known, scope.choices),
      [](const Weight& weight) {
        return stray_tensor(weight.stored->data.input->path, weight.name);
      },
      verdict);
  report_unused(
      missing, spares_among(given, found, is_known, scope.choices),
      [&](const Weight& weight) { return missing_tensor(checkpoint.folder(), weight.name); },
      verdict);
  compare_values(std::move(pairs), options, verdict);
  explain_rescaling(found, verdict);
}

}  // namespace kconv
