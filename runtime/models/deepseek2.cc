// DeepSeek V3 and Kimi K2 (arXiv:2412.19437).
#include <cmath>

#include "runtime/models/layers.h"
#include "runtime/models/rotary.h"

namespace kconv {
namespace {

// The model's code does not pass its config's epsilon to the two latent norms.
constexpr float kLatentEpsilon = 1e-6F;

struct Sizes {
  explicit Sizes(const Loader& loader)
      : hidden(loader.size("embedding_length")),
        heads(loader.size("attention.head_count")),
        query_rank(loader.count("attention.q_lora_rank", 0)),
        latent(loader.size("attention.kv_lora_rank")),
        key(loader.size("attention.key_length_mla")),
        rotated(loader.size("rope.dimension_count")),
        value(loader.size("attention.value_length_mla")),
        epsilon(loader.real("attention.layer_norm_rms_epsilon")) {
    loader.expect(rotated < key, "rope.dimension_count");
  }

  size_t unrotated() const { return key - rotated; }

  size_t hidden, heads, query_rank, latent, key, rotated, value;
  float epsilon;
};

std::optional<RoutedExperts> load_experts(Loader& loader, const std::string& block, size_t hidden) {
  constexpr uint64_t kSigmoidGating = 2;
  if (!loader.has(block + "ffn_gate_inp.weight")) return std::nullopt;
  loader.expect(loader.count("expert_gating_func", 1) == kSigmoidGating, "expert_gating_func");
  const size_t count = loader.size("expert_count");
  const size_t width = loader.size("expert_feed_forward_length");
  RoutedExperts experts{
      .router = loader.weight(block + "ffn_gate_inp.weight", {count, hidden}),
      .bias = loader.weight(block + "exp_probs_b.bias", {count}),
      .gate = loader.weight(block + "ffn_gate_exps.weight", {count, width, hidden}),
      .up = loader.weight(block + "ffn_up_exps.weight", {count, width, hidden}),
      .down = loader.weight(block + "ffn_down_exps.weight", {count, hidden, width}),
      .used = loader.size("expert_used_count"),
      .groups = loader.size("expert_group_count", 1),
      .used_groups = loader.size("expert_group_used_count", 1),
      .normalizes = loader.flag("expert_weights_norm", false),
      .scale = loader.real("expert_weights_scale", 1)};
  loader.expect(count % experts.groups == 0 && experts.used_groups <= experts.groups,
                "expert_group_count");
  loader.expect(experts.used <= count / experts.groups * experts.used_groups, "expert_used_count");
  return experts;
}

struct LowRankQuery {
  Linear down;
  Norm norm;
};

std::optional<LowRankQuery> load_low_rank_query(Loader& loader, const std::string& block,
                                                const Sizes& n) {
  if (n.query_rank == 0) return std::nullopt;
  return LowRankQuery{{loader, block + "attn_q_a", n.query_rank, n.hidden},
                      {loader, block + "attn_q_a_norm", n.query_rank, kLatentEpsilon}};
}

struct Layer {
  Layer(Loader& loader, const std::string& block, const Sizes& n)
      : attention_norm(loader, block + "attn_norm", n.hidden, n.epsilon),
        low_rank(load_low_rank_query(loader, block, n)),
        query(loader, block + (low_rank ? "attn_q_b" : "attn_q"), n.heads * n.key,
              low_rank ? n.query_rank : n.hidden),
        compress(loader, block + "attn_kv_a_mqa", n.latent + n.rotated, n.hidden),
        latent_norm(loader, block + "attn_kv_a_norm", n.latent, kLatentEpsilon),
        query_to_latent(
            loader.weight(block + "attn_k_b.weight", {n.heads, n.latent, n.unrotated()})),
        latent_to_value(loader.weight(block + "attn_v_b.weight", {n.heads, n.value, n.latent})),
        output(loader, block + "attn_output", n.hidden, n.heads * n.value),
        feed_forward_norm(loader, block + "ffn_norm", n.hidden, n.epsilon),
        experts(load_experts(loader, block, n.hidden)),
        feed_forward(
            loader, block, experts ? "_shexp" : "",
            experts ? loader.size("expert_feed_forward_length") * loader.size("expert_shared_count")
                    : loader.size("feed_forward_length")),
        cache(loader.backend().allocate(loader.context(), n.latent + n.rotated)) {}

  Norm attention_norm;
  std::optional<LowRankQuery> low_rank;
  Linear query, compress;
  Norm latent_norm;
  WeightPtr query_to_latent, latent_to_value;
  Linear output;
  Norm feed_forward_norm;
  std::optional<RoutedExperts> experts;
  GatedFeedForward feed_forward;  // the shared expert, where there are experts
  Activations cache;              // the latent, then the rotated key that all heads share
};

class Deepseek2 final : public Decoder {
 public:
  Deepseek2(Loader& loader, const Sizes& sizes)
      : Decoder(loader, sizes.epsilon),
        n_(sizes),
        layers_(load_layers<Layer>(loader, n_)),
        rotary_(loader, n_.rotated) {}

  Activations advance(std::span<const Token> tokens, size_t position) override {
    Activations x = embed(tokens);
    for (const Layer& layer : layers_) {
      backend().add(attend(layer, layer.attention_norm(x), position), x);
      const Activations normed = layer.feed_forward_norm(x);
      backend().add(layer.feed_forward(normed), x);
      if (layer.experts) backend().add_experts(*layer.experts, normed, x);
    }
    return x;
  }

 private:
  // Keys and values are never expanded: the queries move into the latent space instead.
  Activations attend(const Layer& layer, View in, size_t position) const {
    Backend& device = backend();
    const View fresh = layer.cache.rows(position, in.tokens);
    layer.compress.apply(in, fresh);
    layer.latent_norm.apply(fresh.part(0, n_.latent), fresh.part(0, n_.latent));
    device.rotate(rotary_.rotation, position, fresh.part(n_.latent, n_.rotated));

    const Activations projected = layer.low_rank
                                      ? layer.query(layer.low_rank->norm(layer.low_rank->down(in)))
                                      : layer.query(in);
    const Activations absorbed = device.allocate(in.tokens, n_.heads * fresh.width);
    const View queries = absorbed.split(n_.heads);
    device.multiply(*layer.query_to_latent, projected.split(n_.heads).part(0, n_.unrotated()),
                    queries.part(0, n_.latent));
    device.copy(projected.split(n_.heads).part(n_.unrotated(), n_.rotated),
                queries.part(n_.latent, n_.rotated));
    device.rotate(rotary_.rotation, position, queries.part(n_.latent, n_.rotated));

    const View seen = layer.cache.rows(0, position + in.tokens);
    const Activations latents = device.allocate(in.tokens, n_.heads * n_.latent);
    device.attend(queries, seen, seen.part(0, n_.latent),
                  rotary_.score_scale / std::sqrt(static_cast<float>(n_.key)),
                  latents.split(n_.heads));
    const Activations values = device.allocate(in.tokens, n_.heads * n_.value);
    device.multiply(*layer.latent_to_value, latents.split(n_.heads), values.split(n_.heads));
    return layer.output(values);
  }

  Sizes n_;
  std::vector<Layer> layers_;
  Rotary rotary_;
};

}  // namespace

std::unique_ptr<Network> make_deepseek2(Loader& loader) {
  return std::make_unique<Deepseek2>(loader, Sizes(loader));
}

}  // namespace kconv
