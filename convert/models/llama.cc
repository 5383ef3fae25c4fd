#include "convert/graph/transforms.h"
#include "convert/models/decoder.h"
#include "convert/models/rope.h"

namespace kconv {
namespace {

constexpr std::array<std::string_view, 1> kClassNames{"LlamaForCausalLM"};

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

// transformers rotates element i of a head with element i + size / 2; GGUF rotates neighbours.
TensorPtr interleave_halves(TensorPtr tensor, uint64_t head_size) {
  std::vector<uint64_t> picks(head_size);
  for (uint64_t row = 0; row < head_size; ++row) picks[row] = row % 2 * head_size / 2 + row / 2;
  Shape shape = tensor->shape();
  return pick_rows(std::move(tensor), head_size, std::move(picks), std::move(shape));
}

void map_attention(TensorMap& map, const LayerNames& names) {
  const Heads heads(map.config());
  const uint64_t hidden = map.config().size("hidden_size");
  const auto project = [&](const char* from, const char* to, const Shape& shape, bool is_rotated) {
    const std::string source = names.from + "self_attn." + from;
    TensorPtr weight = map.take(source + ".weight", shape);
    map.put(names.to + to + ".weight", is_rotated ? interleave_halves(weight, heads.size) : weight);
    if (!map.config().flag("attention_bias", false)) return;
    TensorPtr bias = map.take(source + ".bias", {shape[0]});
    if (is_rotated) bias = as_row(interleave_halves(as_column(bias), heads.size));
    map.put(names.to + to + ".bias", bias);
  };
  project("q_proj", "attn_q", {heads.query_count * heads.size, hidden}, true);
  project("k_proj", "attn_k", {heads.key_count * heads.size, hidden}, true);
  project("v_proj", "attn_v", {heads.key_count * heads.size, hidden}, false);
  project("o_proj", "attn_output", {hidden, heads.query_count * heads.size}, false);
}

void map_tensors(TensorMap& map) {
  map_decoder(map, [&](uint64_t, const LayerNames& names) {
    map_attention(map, names);
    map_feed_forward(map, names.from + "mlp.", names.to, "",
                     map.config().size("intermediate_size"));
  });
}

void describe(const ModelConfig& config, Model& model) {
  const Heads heads(config);
  describe_decoder(config, model);
  model.set_count("attention.head_count_kv", heads.key_count);
  model.set_count("attention.key_length", heads.size);
  model.set_count("attention.value_length", heads.size);
  describe_rope(config, heads.size, false, model);
}

}  // namespace

const Architecture kLlama{kClassNames, map_tensors, "llama", describe};

}  // namespace kconv
