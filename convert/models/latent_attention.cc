#include "convert/models/latent_attention.h"

#include <fmt/format.h>

#include "convert/graph/coded.h"
#include "convert/graph/transforms.h"

namespace kconv {

LatentSizes LatentSizes::of(const ModelConfig& config) {
  return {config.size("num_attention_heads"), config.count("q_lora_rank", 0),
          config.size("kv_lora_rank"),        config.size("qk_nope_head_dim"),
          config.size("qk_rope_head_dim"),    config.size("v_head_dim")};
}

TensorPtr map_latent_projections(TensorMap& map, const LayerNames& names) {
  const LatentSizes n = LatentSizes::of(map.config());
  const uint64_t hidden = map.config().size("hidden_size");
  const uint64_t queries = n.heads * (n.own + n.shared);
  const std::string from = names.from + "self_attn.";
  const std::string to = names.to + "attn_";
  if (n.query_rank == 0) {
    map.rename(from + "q_proj", to + "q", {queries, hidden});
  } else {
    map.rename(from + "q_a_proj", to + "q_a", {n.query_rank, hidden});
    map.rename(from + "q_a_layernorm", to + "q_a_norm", {n.query_rank});
    map.rename(from + "q_b_proj", to + "q_b", {queries, n.query_rank});
  }
  map.rename(from + "kv_a_proj_with_mqa", to + "kv_a_mqa", {n.latent + n.shared, hidden});
  map.rename(from + "kv_a_layernorm", to + "kv_a_norm", {n.latent});
  return map.take(from + "kv_b_proj.weight", {n.heads * (n.own + n.value), n.latent});
}

std::array<NamedTensor, 2> split_expansion(const TensorPtr& expansion, const LatentSizes& n,
                                           const std::string& block) {
  return {
      {{block + "attn_k_b.weight", transpose_weight(slice_groups(expansion, n.heads, 0, n.own))},
       {block + "attn_v_b.weight", slice_groups(expansion, n.heads, n.own, n.value)}}};
}

void describe_latent_attention(const LatentSizes& n, Model& model, LatentLayout layout) {
  if (layout == LatentLayout::kSplit) {
    model.set_count("attention.key_length", n.latent + n.shared);
    model.set_count("attention.value_length", n.latent);
    model.set_count("attention.key_length_mla", n.own + n.shared);
    model.set_count("attention.value_length_mla", n.value);
  } else {
    model.set_count("attention.key_length", n.own + n.shared);
    model.set_count("attention.value_length", n.value);
  }
  model.set_count("attention.q_lora_rank", n.query_rank);
  model.set_count("attention.kv_lora_rank", n.latent);
  if (const float epsilon = model.metadata.real(model.key("attention.layer_norm_rms_epsilon"));
      epsilon != 1e-6F) {
    model.notes.push_back(fmt::format(
        "llama.cpp uses epsilon {} in the two latent norms; krun uses 1e-06, as transformers does",
        epsilon));
  }
}

}  // namespace kconv
