#include "convert/models/grouped_attention.h"

#include <fmt/format.h>

#include <algorithm>

#include "convert/graph/transforms.h"
#include "convert/models/rope.h"

namespace kconv {
namespace {

struct Heads {
  explicit Heads(const ModelConfig& config)
      : query_count(config.size("num_attention_heads")),
        key_count(config.size("num_key_value_heads", query_count)),
        size(config.size("head_dim", config.size("hidden_size") / query_count)) {
    if (query_count % key_count != 0) {
      config.refuse("num_key_value_heads", "a divisor of num_attention_heads");
    }
    if (size % 2 != 0) config.refuse("head_dim", "an even number");
  }

  uint64_t query_count;
  uint64_t key_count;
  uint64_t size;
};

std::vector<int32_t> windowed_layers(const ModelConfig& config, uint64_t first_layer) {
  std::vector<int32_t> is_windowed(config.size("num_hidden_layers"));
  const std::span<const Json> types = config["layer_types"].items();
  if (config.has("layer_types") && types.size() != is_windowed.size()) {
    config.refuse("layer_types", "a type for each layer");
  }
  for (size_t layer = 0; layer < is_windowed.size(); ++layer) {
    const bool slides =
        types.empty() ? layer >= first_layer : types[layer].text() == "sliding_attention";
    if (!slides && !types.empty() && types[layer].text() != "full_attention") {
      config.refuse_unsupported("layer_types");
    }
    is_windowed[layer] = slides ? 1 : 0;
  }
  return is_windowed;
}

}  // namespace

void map_grouped_attention(TensorMap& map, const LayerNames& names, const AttentionStyle& style) {
  const Heads heads(map.config());
  const uint64_t hidden = map.config().size("hidden_size");
  const std::string from = names.from + "self_attn.";
  const std::string to = names.to + "attn_";
  const auto project = [&](const std::string& role, uint64_t head_count, bool is_reordered) {
    const uint64_t rows = head_count * heads.size;
    TensorPtr weight = map.take(from + role + "_proj.weight", {rows, hidden});
    map.put(to + role + ".weight",
            is_reordered ? interleave_halves(weight, heads.size, heads.size) : weight);
    if (!style.has_input_biases) return;
    TensorPtr bias = map.take_optional_bias(from + role + "_proj", rows);
    if (is_reordered) bias = as_row(interleave_halves(as_column(bias), heads.size, heads.size));
    map.put(to + role + ".bias", bias);
  };
  project("q", heads.query_count, style.interleaves_halves);
  project("k", heads.key_count, style.interleaves_halves);
  project("v", heads.key_count, false);
  map.rename(from + "o_proj", to + "output", {hidden, heads.query_count * heads.size});
  if (style.has_output_bias) {
    map.put(to + "output.bias", map.take_optional_bias(from + "o_proj", hidden));
  }
  if (!style.normalizes_heads) return;
  map.rename(from + "q_norm", to + "q_norm", {heads.size});
  map.rename(from + "k_norm", to + "k_norm", {heads.size});
}

void describe_grouped_attention(const ModelConfig& config, Model& model) {
  const Heads heads(config);
  model.set_count("attention.head_count_kv", heads.key_count);
  model.set_count("attention.key_length", heads.size);
  model.set_count("attention.value_length", heads.size);
  describe_rope(config, heads.size, false, model);
}

void describe_window(const ModelConfig& config, std::optional<uint64_t> first_layer, Model& model) {
  std::vector<int32_t> is_windowed = windowed_layers(config, first_layer.value_or(0));
  if (!first_layer) std::ranges::fill(is_windowed, 1);
  if (!config.has("sliding_window") || std::ranges::count(is_windowed, 1) == 0) return;
  const uint64_t window = config.size("sliding_window");
  model.set_count("attention.sliding_window", window);
  if (std::ranges::count(is_windowed, 0) != 0) {
    model.metadata.set_i32s(kWindowedLayersKey, is_windowed);
  }
  const uint64_t context = model.metadata.count(model.key("context_length"));
  if (window >= context) return;
  model.set_count("context_length", window);
  model.metadata.set_u32(kWholeContextKey, static_cast<uint32_t>(context));
  model.notes.push_back(fmt::format(
      "llama.cpp ignores this model's sliding window and would differ from it beyond {} tokens, "
      "so that is the file's context_length; krun runs all {}",
      window, context));
}

}  // namespace kconv
