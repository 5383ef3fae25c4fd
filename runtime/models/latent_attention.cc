#include "runtime/models/latent_attention.h"

#include <cmath>

#include "convert/models/latent_attention.h"

namespace kconv {
namespace {

// The models' code does not pass its config's epsilon to the two latent norms.
constexpr float kLatentEpsilon = 1e-6F;

}  // namespace

LatentAttention::Sizes::Sizes(const Loader& loader)
    : is_split(loader.count("attention.key_length_mla", 0) != 0),
      hidden(loader.size("embedding_length")),
      heads(loader.size("attention.head_count")),
      query_rank(loader.count("attention.q_lora_rank", 0)),
      latent(loader.size("attention.kv_lora_rank")),
      key(loader.size(is_split ? "attention.key_length_mla" : "attention.key_length")),
      shared(loader.size("rope.dimension_count")),
      value(loader.size(is_split ? "attention.value_length_mla" : "attention.value_length")) {
  loader.expect(shared < key, "rope.dimension_count");
}

LatentAttention::Indexer::Indexer(Loader& loader, const std::string& module, const Sizes& n)
    : heads(loader.size("attention.indexer.head_count")),
      width(loader.size("attention.indexer.key_length")),
      count(loader.size("attention.indexer.top_k")),
      query(loader, module + "attn_q_b", heads * width, loader.size("attention.q_lora_rank")),
      key(loader, module + "attn_k", width, n.hidden),
      weights(loader, module + "proj", heads, n.hidden),
      key_norm(loader, module + "k_norm", width,
               loader.real("attention.layer_norm_epsilon", 1e-5F)) {}

LatentAttention::LatentAttention(Loader& loader, const std::string& block)
    : backend_(&loader.backend()),
      n_(loader),
      query_(loader, block + (n_.query_rank != 0 ? "attn_q_b" : "attn_q"), n_.heads * n_.key,
             n_.query_rank != 0 ? n_.query_rank : n_.hidden),
      compress_(loader, block + "attn_kv_a_mqa", n_.latent + n_.shared, n_.hidden),
      latent_norm_(loader, block + "attn_kv_a_norm", n_.latent, kLatentEpsilon),
      output_(loader, block + "attn_output", n_.hidden, n_.heads * n_.value) {
  load_expansion(loader, block);
  if (n_.query_rank != 0) {
    low_rank_ = {{loader, block + "attn_q_a", n_.query_rank, n_.hidden},
                 {loader, block + "attn_q_a_norm", n_.query_rank, kLatentEpsilon}};
  }
  if (loader.has(block + "indexer.attn_k.weight")) indexer_.emplace(loader, block + "indexer.", n_);
  if (loader.has(block + "attn_gate.weight")) {
    gate_.emplace(loader, block + "attn_gate", n_.heads * n_.value, n_.hidden);
  }
}

void LatentAttention::load_expansion(Loader& loader, const std::string& block) {
  if (n_.is_split) {
    query_to_latent_ = loader.weight(block + "attn_k_b.weight", {n_.heads, n_.latent, n_.own()});
    latent_to_value_ = loader.weight(block + "attn_v_b.weight", {n_.heads, n_.value, n_.latent});
    return;
  }
  expansion_name_ = block + "attn_kv_b.weight";
  const auto [keys, values] =
      split_expansion(loader.tensor(expansion_name_, {n_.heads * (n_.own() + n_.value), n_.latent}),
                      {n_.heads, n_.query_rank, n_.latent, n_.own(), n_.shared, n_.value}, block);
  query_to_latent_ = backend_->load("", keys.tensor);
  latent_to_value_ = backend_->load("", values.tensor);
}

Past LatentAttention::make_past(size_t context) const {
  return {.keys = backend_->make_cache(CacheKind::kKeys, context, 1, n_.latent + n_.shared),
          .index_keys = indexer_ ? backend_->allocate(context, indexer_->width) : Activations{}};
}

Activations LatentAttention::operator()(View in, const Past& past, size_t position,
                                        const Rotary* rotary) const {
  const Activations fresh = compress_(in);
  latent_norm_.apply(fresh.part(0, n_.latent), fresh.part(0, n_.latent));
  backend_->show_inputs(expansion_name_, fresh.part(0, n_.latent));

  const Activations low_rank = low_rank_ ? low_rank_->norm(low_rank_->down(in)) : Activations{in};
  const Activations projected = query_(low_rank);
  const Activations absorbed = backend_->allocate(in.tokens, n_.heads * fresh.width);
  const View queries = absorbed.split(n_.heads);
  backend_->multiply(*query_to_latent_, projected.split(n_.heads).part(0, n_.own()),
                     queries.part(0, n_.latent));
  backend_->copy(projected.split(n_.heads).part(n_.own(), n_.shared),
                 queries.part(n_.latent, n_.shared));
  if (rotary != nullptr) {
    backend_->rotate(rotary->rotation, position, fresh.part(n_.latent, n_.shared));
    backend_->rotate(rotary->rotation, position, queries.part(n_.latent, n_.shared));
  }

  backend_->remember(fresh, position, *past.keys);

  const float scale =
      (rotary != nullptr ? rotary->score_scale : 1) / std::sqrt(static_cast<float>(n_.key));
  const Activations latents = gather(in, low_rank, queries, past, position, scale);
  const Activations values = backend_->allocate(in.tokens, n_.heads * n_.value);
  backend_->multiply(*latent_to_value_, latents.split(n_.heads), values.split(n_.heads));
  if (gate_) backend_->scale_by_sigmoid((*gate_)(in), values);
  return output_(values);
}

Activations LatentAttention::gather(View in, View low_rank, View queries, const Past& past,
                                    size_t position, float scale) const {
  const size_t seen = position + in.tokens;
  Activations latents = backend_->allocate(in.tokens, n_.heads * n_.latent);
  const auto attend = [&](const KeyChoice* choice) {
    backend_->attend({queries, position, *past.keys, nullptr, scale, choice},
                     latents.split(n_.heads));
  };
  if (indexer_) {
    indexer_->key_norm.apply(indexer_->key(in), past.index_keys.rows(position, in.tokens));
  }
  if (!indexer_ || seen <= indexer_->count) {
    attend(nullptr);
    return latents;
  }
  const Activations index_queries = indexer_->query(low_rank);
  const Activations weights = indexer_->weights(in);
  const KeyChoice choice{index_queries.split(indexer_->heads), weights,
                         past.index_keys.rows(0, seen), indexer_->count};
  attend(&choice);
  return latents;
}

}  // namespace kconv
