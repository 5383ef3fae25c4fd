#include "convert/stages/compress.h"

#include <algorithm>
#include <map>

#include "convert/graph/kept_groups.h"
#include "convert/graph/leaves.h"
#include "convert/lanes.h"
#include "convert/models/architecture.h"
#include "convert/regex.h"
#include "convert/sources/settings_keys.h"
#include "convert/sources/tied_head.h"
#include "convert/text.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr unsigned kSmallestGroup = 32;
constexpr std::string_view kHeadName = "lm_head";

enum class ModuleKind : uint8_t { kOther, kLinear, kEmbedding, kHead };

// A loader replaces the modules that the config targets, so one that is not certain is left alone.
ModuleKind kind_of(const std::string& module) {
  static const std::array<std::pair<Regex, ModuleKind>, 3> kinds{{
      {{R"((.*\.)?(embed_tokens|embed_in|embed|wte|(word|tok)_embeddings)$)",
        Regex::Mode::kAtStart},
       ModuleKind::kEmbedding},
      {{R"((.*\.)?lm_head$|(embed_out|head|output)$)", Regex::Mode::kAtStart}, ModuleKind::kHead},
      {{R"(.*\.\d+\.(.*\.)?(\w*_proj(_with_mqa)?|fc(\d|_in|_out)|c_fc|c_attn|w([1-3]|i_\d|[iqkvo]|kv|gate)(_[ab])?)"
        R"(|dense(_\w+)?|query(_key_value)?|key|value|[qkvo]|(\w+_)?lin\d?|linear_?\d)$)",
        Regex::Mode::kAtStart},
       ModuleKind::kLinear},
  }};
  for (const auto& [pattern, kind] : kinds) {
    if (pattern.matches(module) == true) return kind;
  }
  return ModuleKind::kOther;
}

// The model types whose variants transformers has been seen to load. It gives a module that it
// renames random weights, and only logs that.
constexpr std::string_view kLoadPacked =
    "deepseek_v2 deepseek_v3 deepseek_v4 gpt_bigcode gpt_neox kimi_k2 llama llava mistral mixtral "
    "opt phi3 phimoe qwen2 qwen3 qwen3_moe";
// These have their 8 bits unpacked, which more models load.
constexpr std::string_view kLoadWithPlainBytes =
    "bloom cohere glm4 granite olmo2 olmoe phi smollm3 starcoder2";
// So have these, which load only with 8 bits, and only in their layers.
constexpr std::string_view kLoadInt8Layers = "falcon gemma2 gemma3_text";
// LLaVA takes any vision tower, and these load packed. SigLIP's does not.
constexpr std::string_view kTowersLoadPacked = "clip_vision_model pixtral";

bool has_other_tower(const Json& config) {
  const std::string& tower = config["vision_config"]["model_type"].text();
  return config["model_type"].text() == "llava" && !tower.empty() &&
         !is_among(tower, kTowersLoadPacked);
}

CompressOptions suited_to(const Weights& weights, CompressOptions options, Plan& plan) {
  const std::string& model_type = weights.checkpoint().config()["model_type"].text();
  if (!has_other_tower(weights.checkpoint().config())) {
    options.spares_tower = false;
  } else if (options.spares_tower) {
    plan.options.emplace_back("float-tower", "true");
  } else {
    plan.notes.emplace_back(
        "transformers may not load the result, which 0.1.0 began with a packed vision tower; "
        "quantize the result again with the same types, which keeps its values");
  }
  if (is_among(model_type, kLoadPacked)) return options;
  const bool is_int8_layers =
      options.type.bits == 8 && !options.embedding_type && !options.head_type;
  const bool loads = is_among(model_type, kLoadWithPlainBytes) ||
                     (is_int8_layers && is_among(model_type, kLoadInt8Layers));
  // A job that has deleted part of its source must be able to finish.
  if (!loads && !options.is_recorded && !plan.source.has_consumed()) {
    fail_input(
        "{}: has the model_type \"{}\", which transformers is not known to load with these types, "
        "and may give random weights; write a GGUF, or use \"kconv dequant --dtype f16\"",
        weights.checkpoint().folder(), model_type);
  }
  // transformers takes experts only if they are packed.
  const bool has_experts = std::ranges::any_of(
      weights.all(), [](const Weight& weight) { return contains(weight.name, ".experts."); });
  options.type.is_packed = options.type.bits != 8 || has_experts;
  if (options.head_type) options.head_type->is_packed = options.head_type->bits != 8;
  return options;
}

// Each weight becomes up to three tensors, so the plan of a model with many experts is several
// times the size of its headers. The job would find that out only once the memory is spent.
void expect_room_to_plan(const Weights& weights, const CompressOptions& options, const Plan& plan) {
  constexpr uint64_t kBytesPerWeight = 3 * kKiB;
  constexpr uint64_t kJobBytes = 64 * kMiB;
  const uint64_t plan_bytes = weights.all().size() * kBytesPerWeight;
  const uint64_t needed_bytes = peak_resident_bytes() + plan_bytes;
  // A small plan is made, so that the job can name its exact minimum.
  if (plan_bytes < kJobBytes || needed_bytes <= options.max_memory_bytes) return;
  fail_usage(
      "{}: cannot be planned within {} bytes of memory; raise --max-memory to at least {}MiB",
      plan.artifact, options.max_memory_bytes,
      divide_up(needed_bytes + plan_bytes / 4 + kJobBytes, kMiB));
}

// A tied matrix may be saved under the head's name alone.
std::optional<Weight> embedding_saved_as_head(const Weights& weights, const ModelConfig& config) {
  const Weight* head = weights.find(fmt::format("{}.weight", kHeadName));
  const auto is_embedding = [](const Weight& weight) {
    return kind_of(stem_of(weight.name, ".weight")) == ModuleKind::kEmbedding;
  };
  if (head == nullptr || !config.flag("tie_word_embeddings", false) ||
      weights.find("model.norm.weight") == nullptr ||
      std::ranges::any_of(weights.all(), is_embedding)) {
    return std::nullopt;
  }
  Weight embedding = *head;
  embedding.name = "model.embed_tokens.weight";
  return embedding;
}

// Which modules get which type.
class Targets {
 public:
  explicit Targets(const CompressOptions& options) : options_(options) {}

  std::optional<GroupType> choose(const Weight& weight) {
    const std::string module = stem_of(weight.name, ".weight");
    if (weight.shape().size() == 3 && contains(weight.name, "experts")) ++fused_count_;
    if (module.empty() || !weight.is_numeric() || weight.shape().size() != 2) return std::nullopt;
    if (options_.spares_tower && contains(module, "vision_tower.")) {
      ++tower_count_;
      return std::nullopt;
    }
    const ModuleKind kind = kind_of(module);
    ++counts_[kind];
    std::optional<GroupType> type;
    if (kind == ModuleKind::kLinear) type = options_.type;
    if (kind == ModuleKind::kEmbedding) type = options_.embedding_type;
    if (kind == ModuleKind::kHead) type = options_.head_type;
    if (type) type = fit(weight, loadable(weight, kind, *type));
    if (kind == ModuleKind::kEmbedding) {
      embedding_type_ = type;
      if (options_.names_embeddings) embeddings_.insert(module);
    }
    quantized_count_ += type ? 1 : 0;
    modules_[module] = type;
    // transformers may give the head and a router these names as it loads them.
    if (module.ends_with(".gate") && !type) modules_[stem_of(module, "gate") + "router"] = type;
    if (kind == ModuleKind::kHead) modules_[std::string(kHeadName)] = type;
    return type;
  }

  bool has_own_head() const {
    return counts_.contains(ModuleKind::kHead) && counts_.at(ModuleKind::kHead) != 0;
  }

  // A tied head shares the embedding's codes, but is a module that needs scales of its own.
  std::optional<GroupType> choose_for_tied_head(const ModelConfig& config) {
    const std::string_view class_name = class_name_of(config);
    // What was saved from a base class also loads as a language model, if it is tied.
    const bool has_head =
        class_name.ends_with("ForCausalLM") || class_name.ends_with("LMHeadModel") ||
        class_name.ends_with("ForConditionalGeneration") ||
        (class_name.ends_with("Model") && config.flag("tie_word_embeddings", true));
    if (has_own_head()) return std::nullopt;
    // BERT's is tied too.
    if (class_name.ends_with("ForMaskedLM")) modules_["cls.predictions.decoder"] = std::nullopt;
    return modules_[std::string(kHeadName)] = has_head ? embedding_type_ : std::nullopt;
  }

  // Refuses options that have had no effect, and notes what was left out.
  void account(const std::string& source, std::vector<std::string>& notes) {
    if (counts_[ModuleKind::kLinear] == 0 || quantized_count_ == 0) {
      fail_input(
          "{}: has no linear layer that can be told by its name and has rows of a multiple of {}; "
          "use \"kconv dequant --dtype f16\" for a smaller copy",
          source, kSmallestGroup);
    }
    if (options_.embedding_type && counts_[ModuleKind::kEmbedding] == 0) {
      fail_usage(
          "--token-embedding-type: {} has no embedding that can be told by its name; leave it out",
          source);
    }
    if (options_.head_type && counts_[ModuleKind::kHead] == 0) {
      fail_usage("--output-tensor-type: {} stores no head of its own; leave it out", source);
    }
    if (options_.head_type && counts_[ModuleKind::kEmbedding] == 0) {
      fail_usage("--output-tensor-type: the head of {} is its embedding too; leave it out", source);
    }
    if (!options_.names_embeddings && embedding_type_ == options_.type) {
      notes.emplace_back(
          "transformers cannot run the result, whose config 0.1.0 began without the embedding; "
          "quantize the result again with the same types, which keeps its values");
    }
    const auto note = [&](uint64_t count, std::string_view fate) {
      if (count != 0) notes.push_back(fmt::format("{} {}", count_of(count, "tensor"), fate));
    };
    note(narrowed_count_, "took smaller groups, which their rows divide into");
    note(widened_count_, "took 8 bits, since transformers would not load them packed");
    note(ragged_count_, "stayed floats, since their rows are no multiple of 32");
    note(tower_count_,
         "of the vision tower stayed floats, since transformers is not known to load it packed");
    note(fused_count_,
         "of fused experts stayed floats, since transformers loads those no other way");
    note(counts_[ModuleKind::kOther],
         "stayed floats, being matrices but not plainly linear layers");
  }

  Json config() const {
    // transformers renames the modules within some towers.
    const std::string_view tower = tower_count_ != 0 ? R"(re:(.*\.)?vision_tower\.)" : "";
    return describe_groups(options_.type, modules_, embeddings_, tower);
  }

 private:
  // transformers looks for the weight of an embedding, and of some models' c_proj, before it has
  // unpacked any.
  GroupType loadable(const Weight& weight, ModuleKind kind, const GroupType& wanted) {
    if (kind != ModuleKind::kEmbedding && !weight.name.ends_with(".c_proj.weight")) return wanted;
    widened_count_ += wanted.bits == 8 ? 0 : 1;
    return {8, wanted.group_weights, false};
  }

  // The library refuses a short last group.
  std::optional<GroupType> fit(const Weight& weight, const GroupType& wanted) {
    const uint64_t columns = weight.shape()[1];
    GroupType type = wanted;
    while (type.group_weights >= kSmallestGroup && columns % type.group_weights != 0) {
      type.group_weights /= 2;
    }
    if (type == wanted && element_count(weight.shape()) != 0) return type;
    if (contains(weight.name, ".experts.")) {
      fail_input(
          "{} has rows of {}, which do not divide into groups of {}, and all experts must have one "
          "type; choose groups that divide them, or write a GGUF",
          weight.tensor->origin(0), columns, wanted.group_weights);
    }
    const bool fits = type.group_weights >= kSmallestGroup && type != wanted;
    ++(fits ? narrowed_count_ : ragged_count_);
    return fits ? std::optional(type) : std::nullopt;
  }

  CompressOptions options_;
  std::map<ModuleKind, uint64_t> counts_;
  ModuleTypes modules_;
  std::set<std::string> embeddings_;
  std::optional<GroupType> embedding_type_;
  uint64_t quantized_count_ = 0;
  uint64_t widened_count_ = 0;
  uint64_t narrowed_count_ = 0;
  uint64_t ragged_count_ = 0;
  uint64_t tower_count_ = 0;
  uint64_t fused_count_ = 0;
};

bool has_codes_of(const Weight& weight, const GroupType& type) {
  const Codec& own = weight.tensor->exact_codec();
  return (own == kQ4_0 || (type.bits == 8 && (own == kQ5_0 || own == kQ8_0))) &&
         weight.group_weights % type.group_weights == 0;
}

// transformers casts scales to the model's dtype as it loads them, so new ones are made in it.
const Codec& scale_type_of(const Weight& weight, bool keeps_codes) {
  if (keeps_codes && !weight.has_bf16_scales) return kF16;
  return weight.is_packed ? kBF16 : weight.tensor->native_codec();
}

// The tensors that one weight becomes.
class ModuleParts {
 public:
  ModuleParts(const Weight& weight, const GroupType& type, bool keeps_codes,
              std::vector<Section>& sections, Plan& plan)
      : weight_(weight),
        type_(type),
        scale_type_(scale_type_of(weight, keeps_codes)),
        tensor_(keeps_codes
                    ? kept_groups(weight.tensor, type.form(), type.group_weights, scale_type_)
                    : weight.tensor),
        codecs_(group_codecs(type.form(), type.group_weights, scale_type_)),
        sections_(sections),
        plan_(plan) {}

  void add_all() {
    Shape shape = weight_.shape();
    if (type_.is_packed) {
      add(weight_.name + "_packed", "I32", {shape[0], shape[1] * type_.bits / 32}, tensor_,
          codecs_.codes);
      add(weight_.name + "_shape", "I64", {2},
          literal_bytes(std::string(text_of(writable_bytes(std::span(shape))))), kRawBytes);
    } else {
      add(weight_.name, "I8", shape, tensor_, codecs_.codes);
    }
    add_scales(weight_.name);
    plan_.totals.add(type_.bits == 4 ? "INT4" : "INT8", shape, size_bytes_);
  }

  void add_scales(const std::string& weight_name) {
    const Shape& shape = weight_.shape();
    add(weight_name + "_scale", scale_type_.name, {shape[0], shape[1] / type_.group_weights},
        tensor_, codecs_.scales);
  }

 private:
  void add(std::string name, std::string_view dtype, Shape shape, TensorPtr tensor,
           const Codec& codec) {
    const auto& form = plan_.made_forms.emplace_back(std::make_shared<StoredTensor>(
        StoredTensor{std::move(name), find_dtype(dtype), std::move(shape)}));
    sections_.push_back({form->name, std::move(tensor), &codec, form.get()});
    size_bytes_ += sections_.back().size_bytes();
  }

  const Weight& weight_;
  GroupType type_;
  const Codec& scale_type_;
  TensorPtr tensor_;
  GroupCodecs codecs_;
  std::vector<Section>& sections_;
  Plan& plan_;
  uint64_t size_bytes_ = 0;
};

}  // namespace

Plan plan_compress(const Weights& weights, const std::string& folder,
                   const CompressOptions& options) {
  const ModelConfig source = config_of(weights.checkpoint());
  if (source.json().is_null()) {
    fail_input("{}: is missing, and would describe the packing; download it", source.origin());
  }
  Plan plan = start_checkpoint_plan("quantize", weights, folder);
  const auto name = [](const std::optional<GroupType>& type) { return type ? type->name() : ""; };
  plan.options = {{"type", options.type.name()},
                  {"token-embedding-type", name(options.embedding_type)},
                  {"output-tensor-type", name(options.head_type)},
                  {"max-shard-size", std::to_string(options.max_shard_bytes)}};
  Targets targets(suited_to(weights, options, plan));
  expect_room_to_plan(weights, options, plan);
  std::vector<Section> sections;
  sections.reserve(3 * weights.all().size() + 1);
  const Weight* embedding = nullptr;
  bool has_repacked = false;
  const auto parts_of = [&](const Weight& weight, const GroupType& type) {
    const bool keeps_codes = options.repacks && has_codes_of(weight, type);
    has_repacked = has_repacked || keeps_codes;
    return ModuleParts(weight, type, keeps_codes, sections, plan);
  };
  const std::optional<Weight> renamed =
      options.embedding_type ? embedding_saved_as_head(weights, source) : std::nullopt;
  for (const Weight& stored : weights.all()) {
    const Weight& weight = renamed && renamed->stored == stored.stored ? *renamed : stored;
    if (const std::optional<GroupType> type = targets.choose(weight)) {
      parts_of(weight, *type).add_all();
      if (kind_of(stem_of(weight.name, ".weight")) == ModuleKind::kEmbedding) embedding = &weight;
      continue;
    }
    const Section& section = sections.emplace_back(plain_section(weight, nullptr));
    plan.totals.add(section.type(), section.shape(), section.size_bytes());
  }
  if (const std::optional<GroupType> type = targets.choose_for_tied_head(source);
      type && embedding != nullptr) {
    parts_of(*embedding, *type).add_scales(fmt::format("{}.weight", kHeadName));
  }
  if (has_repacked) plan.options.emplace_back("repack", "true");
  targets.account(weights.checkpoint().folder(), plan.notes);

  Json config = plain_config(weights, nullptr, plan);
  if (targets.has_own_head() && (options.head_type || options.embedding_type)) {
    untie_embeddings(config);
  }
  if (options.head_type && options.unties_text_model) untie_text_model(config);
  if (options.head_type && ties_text_model(config)) {
    plan.notes.emplace_back(
        "transformers cannot load the result, whose config 0.1.0 began with a tied head; "
        "quantize the result again with the same types, which keeps its values");
  }
  config.append("quantization_config", targets.config());
  // A module counts once, and not as its three parts.
  const TypeTotals totals = plan.totals;
  add_checkpoint_files(plan, std::move(sections), config, options.max_shard_bytes);
  plan.totals = totals;
  return plan;
}

}  // namespace kconv
