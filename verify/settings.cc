#include "verify/settings.h"

#include <algorithm>
#include <cmath>

#include "convert/models/architecture.h"
#include "formats/vocabulary/pre_tokenizers.h"

namespace kconv {
namespace {

template <class T>
double number_at(const char* bytes) {
  return static_cast<double>(load<T>(bytes));
}

// By GgufType.
constexpr std::array<double (*)(const char*), 13> kNumberReaders{number_at<uint8_t>,
                                                                 number_at<int8_t>,
                                                                 number_at<uint16_t>,
                                                                 number_at<int16_t>,
                                                                 number_at<uint32_t>,
                                                                 number_at<int32_t>,
                                                                 number_at<float>,
                                                                 number_at<uint8_t>,
                                                                 nullptr,
                                                                 nullptr,
                                                                 number_at<uint64_t>,
                                                                 number_at<int64_t>,
                                                                 number_at<double>};

Setting value_of(const GgufMetadata& metadata, const GgufMetadata::Entry& entry) {
  if (entry.type == GgufType::kString) return {.texts = {metadata.string(entry.key)}};
  GgufType type = entry.type;
  std::string_view data = entry.encoded;
  if (type == GgufType::kArray) {
    type = static_cast<GgufType>(load<uint32_t>(data.data()));
    if (type == GgufType::kString) return {.texts = metadata.strings(entry.key)};
    data.remove_prefix(GgufMetadata::array_head(type, 0).size());
  }
  Setting setting;
  for (size_t at = 0; at < data.size(); at += gguf_scalar_bytes(type)) {
    setting.numbers.push_back(kNumberReaders.at(static_cast<size_t>(type))(&data[at]));
  }
  return setting;
}

// Besides the architecture's own.
constexpr auto kActedOn =
    std::to_array<std::string_view>({"general.architecture", "general.sampling.", "tokenizer.",
                                     "adapter.", "kconv.", "lilicorr.", "prism.", "xielu."});

// The keys that start with one prefix, by the rest of their names.
class KeyFamily {
 public:
  KeyFamily(Settings& settings, std::string prefix)
      : settings_(settings), prefix_(std::move(prefix)) {}

  bool has(std::string_view name) const { return settings_.contains(key(name)); }
  Setting get(std::string_view name) const { return has(name) ? settings_[key(name)] : Setting{}; }
  double number(std::string_view name, double absent = 0) const {
    const Setting setting = get(name);
    return setting.numbers.empty() ? absent : setting.numbers.front();
  }
  std::string_view text(std::string_view name, std::string_view absent = "") const {
    const Setting setting = get(name);
    return setting.texts.empty() ? absent : setting.texts.front();
  }

  void set(std::string_view name, Setting value) const { settings_[key(name)] = std::move(value); }
  void set(std::string_view name, double value) const { set(name, Setting{{value}}); }
  void assume(std::string_view name, double value) const {
    if (!has(name)) set(name, value);
  }
  // llama.cpp takes 0 for absent.
  void assume_for_zero(std::string_view name, double value) const {
    if (number(name) == 0) set(name, value);
  }
  // Every key that starts so.
  void drop(std::string_view start) const {
    std::erase_if(settings_, [whole = key(start)](const auto& entry) {
      return entry.first.starts_with(whole);
    });
  }

 private:
  std::string key(std::string_view name) const { return prefix_ + std::string(name); }

  Settings& settings_;
  std::string prefix_;
};

void settle_attention(const KeyFamily& model) {
  if (!model.has("attention.head_count_kv")) {
    model.set("attention.head_count_kv", model.get("attention.head_count"));
  }
  const double head = std::floor(model.number("embedding_length") /
                                 std::max(model.number("attention.head_count"), 1.0));
  model.assume("attention.key_length", head);
  model.assume("attention.value_length", head);
  model.assume("attention.q_lora_rank", 0);
  model.assume("attention.causal", 1);
  const double window = model.number("attention.sliding_window", -1);
  if (window == 0 || window >= model.number("context_length")) {
    model.drop("attention.sliding_window");
  }
}

void settle_rope(const KeyFamily& model) {
  model.assume("rope.dimension_count", model.number("attention.key_length"));
  model.assume("rope.freq_base", 10000);
  model.assume("rope.scaling.factor", model.number("rope.scale_linear"));
  model.assume_for_zero("rope.scaling.factor", 1);
  model.drop("rope.scale_linear");
  model.drop("rope.scaling.finetuned");
  const std::string_view kind = model.text("rope.scaling.type", "linear");
  if (kind == "none") model.set("rope.scaling.factor", 1);
  model.set("rope.scaling.type", {.texts = {kind == "none" ? "linear" : kind}});
  model.assume("rope.scaling.attn_factor", 1);
  const double multiplier = model.number("rope.scaling.yarn_log_multiplier");
  if (kind == "yarn") {
    // Above 1, llama.cpp's converter means the whole magnitude by it.
    if (const double whole = model.number("rope.scaling.yarn_attn_factor"); whole > 1) {
      const double usual = 1 + 0.1 * std::log(std::max(model.number("rope.scaling.factor"), 1.0));
      model.set("rope.scaling.attn_factor",
                model.number("rope.scaling.attn_factor") * whole / usual);
    }
    model.drop("rope.scaling.yarn_attn_factor");
    model.assume_for_zero("rope.scaling.original_context_length", model.number("context_length"));
    model.assume("rope.scaling.yarn_beta_fast", 32);
    model.assume("rope.scaling.yarn_beta_slow", 1);
    model.assume("rope.scaling.yarn_ext_factor", 1);
    model.assume("rope.scaling.yarn_truncate", 1);
  } else if (kind != "longrope") {
    model.drop("rope.scaling.yarn_");
    model.drop("rope.scaling.original_context_length");
  }
  // It counts only in proportion to the factor's logarithm.
  model.set("rope.scaling.yarn_log_multiplier",
            model.number("rope.scaling.factor") > 1 ? multiplier : 0);
}

void settle_experts(const KeyFamily& model, bool normalizes) {
  model.assume("leading_dense_block_count", 0);
  const double experts = model.number("expert_count");
  if (experts == 0) return model.drop("expert_");
  model.assume_for_zero("expert_weights_scale", 1);
  model.assume_for_zero("expert_gating_func", 1);
  model.assume("expert_weights_norm", normalizes ? 1 : 0);
  model.assume("expert_shared_count", 0);
  model.drop("expert_shared_feed_forward_length");
  // Groups that rule nothing out.
  const double groups = model.number("expert_group_count");
  if (groups <= std::max(model.number("expert_group_used_count"), 1.0) || groups >= experts) {
    model.set("expert_group_count", 1);
    model.set("expert_group_used_count", 1);
  }
}

void settle_model(const KeyFamily& model, std::string_view architecture) {
  // Layers for multi-token prediction take no part in the logits.
  model.set("block_count", model.number("block_count") - model.number("nextn_predict_layers"));
  model.drop("nextn_predict_layers");
  model.assume("pooling_type", 0);
  const bool is_kimi_k3 = architecture.starts_with(kKimiK3.gguf_name);
  settle_attention(model);
  settle_rope(model);
  if (is_kimi_k3) {
    model.drop("rope.freq_base");
    model.drop("rope.scaling.");
    // Of K3.1's indexer. Moonshot has published no value, and tools write 1e-6 or 1e-5.
    const double epsilon = model.number("attention.layer_norm_epsilon");
    if (epsilon > 0.99e-6 && epsilon < 1.01e-5) model.drop("attention.layer_norm_epsilon");
  }
  settle_experts(model, !is_kimi_k3 && architecture != "deepseek2");
}

// llama.cpp has several names for most.
std::string_view first_name_of(const PreTokenizer& known) {
  return std::ranges::find_if(kPreTokenizers,
                              [&](const PreTokenizer& row) {
                                return row.patterns == known.patterns &&
                                       row.merging == known.merging;
                              })
      ->name;
}

void settle_tokenizer(const KeyFamily& tokenizer, const KeyFamily& own) {
  const std::string_view kind = tokenizer.text("model");
  const PreTokenizer* known = find_pre_tokenizer(tokenizer.text("pre", "default"));
  if (kind == "llama") {
    tokenizer.drop("pre");
    tokenizer.drop("merges");
    tokenizer.assume("add_bos_token", 1);
    tokenizer.assume("add_space_prefix", 1);
    if (tokenizer.text("metaspace.prepend_scheme") == "never") tokenizer.set("add_space_prefix", 0);
    tokenizer.assume("unknown_token_id", 0);
    tokenizer.assume("bos_token_id", 1);
    tokenizer.assume("eos_token_id", 2);
  } else if (kind == "gpt2") {
    tokenizer.drop("scores");
    tokenizer.assume("add_space_prefix", 0);
    tokenizer.assume("add_bos_token", known != nullptr && known->adds_bos ? 1 : 0);
    if (known != nullptr) tokenizer.set("pre", {.texts = {first_name_of(*known)}});
    if (tokenizer.text("metaspace.prepend_scheme") == "never") tokenizer.drop("metaspace.");
  } else {
    return;
  }
  for (const char* flag : {"add_eos_token", "add_sep_token", "remove_extra_whitespaces",
                           "normalizer.lowercase", "normalizer.strip_accents"}) {
    tokenizer.assume(flag, 0);
  }
  // kconv and llama.cpp's converter each have a key for it.
  const double usual = kind == "gpt2" && known != nullptr && known->composes ? 1 : 0;
  own.assume("tokenizer.nfc", tokenizer.number("normalizer.nfc", usual));
  tokenizer.drop("normalizer.nfc");
  if (own.number("tokenizer.nfc") == usual) own.drop("tokenizer.nfc");
}

}  // namespace

bool has_known_defaults(const GgufMetadata& metadata) {
  const std::string_view name = metadata.string("general.architecture", "");
  return name.starts_with(kKimiK3.gguf_name) ||
         std::ranges::count(all_architectures(), name, &Architecture::gguf_name) != 0;
}

double number_in(const GgufMetadata& metadata, std::string_view key, double absent) {
  const auto entry = std::ranges::find(metadata.entries(), key, &GgufMetadata::Entry::key);
  const Setting setting =
      entry == metadata.entries().end() ? Setting{} : value_of(metadata, *entry);
  return setting.numbers.empty() ? absent : setting.numbers.front();
}

Settings settings_of(const GgufMetadata& metadata) {
  const std::string architecture(metadata.string("general.architecture", ""));
  const std::string prefix = architecture + '.';
  Settings settings;
  for (const GgufMetadata::Entry& entry : metadata.entries()) {
    const auto starts_key = [&](std::string_view start) { return entry.key.starts_with(start); };
    if (!starts_key(prefix) && std::ranges::none_of(kActedOn, starts_key)) continue;
    std::vector<double>& numbers = (settings[entry.key] = value_of(metadata, entry)).numbers;
    // One value for every layer.
    if (starts_key(prefix) && !numbers.empty() &&
        std::ranges::count(numbers, numbers.front()) == std::ssize(numbers)) {
      numbers.resize(1);
    }
  }

  const KeyFamily model(settings, prefix);
  const KeyFamily own(settings, "kconv.");
  model.set("context_length", own.number("context_length", model.number("context_length")));
  own.drop("context_length");
  model.drop("tensor_data_layout");
  if (const auto tokens = settings.find("tokenizer.ggml.tokens"); tokens != settings.end()) {
    model.assume("vocab_size", static_cast<double>(tokens->second.size()));
  }
  if (has_known_defaults(metadata)) settle_model(model, architecture);
  settle_tokenizer({settings, "tokenizer.ggml."}, own);
  return settings;
}

}  // namespace kconv
