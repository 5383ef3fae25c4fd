// From ds4's dialect of Kimi K3 to llama.cpp's.
#include <algorithm>
#include <iterator>

#include "convert/graph/computed.h"
#include "convert/graph/transforms.h"
#include "convert/models/kimi_k3.h"
#include "convert/models/latent_attention.h"
#include "quant/error.h"

namespace kconv {
namespace {

using Renaming = std::pair<std::string_view, std::string_view>;

// Tensors that are in none of these lists keep their names.
constexpr std::array<Renaming, 19> kRenamedTensors{{
    {"kda_q.weight", "attn_q.weight"},
    {"kda_k.weight", "attn_k.weight"},
    {"kda_v.weight", "attn_v.weight"},
    {"kda_output.weight", "attn_output.weight"},
    {"kda_f_a.weight", "ssm_f_a.weight"},
    {"kda_f_b.weight", "ssm_f_b.weight"},
    {"kda_beta.weight", "ssm_beta.weight"},
    {"kda_gate.weight", "ssm_g.weight"},
    {"kda_o_norm.weight", "ssm_norm.weight"},
    {"kda_dt_bias.weight", "ssm_dt.bias"},
    {"kda_q_conv.weight", "ssm_conv1d_q.weight"},
    {"kda_k_conv.weight", "ssm_conv1d_k.weight"},
    {"kda_v_conv.weight", "ssm_conv1d_v.weight"},
    {"moe_latent_down.weight", "ffn_routed_down.weight"},
    {"moe_latent_norm.weight", "ffn_routed_norm.weight"},
    {"moe_latent_up.weight", "ffn_routed_up.weight"},
    {"indexer.wq_b.weight", "indexer.attn_q_b.weight"},
    {"indexer.wk.weight", "indexer.attn_k.weight"},
    {"indexer.weights_proj.weight", "indexer.proj.weight"},
}};
constexpr std::array<Renaming, 3> kFusedTensors{
    {{"res_attn", "attn_res"}, {"res_ffn", "ffn_res"}, {"output_res", "output_res"}}};

constexpr std::array<Renaming, 15> kCountKeys{{
    {"block_count", "block_count"},
    {"context_length", "context_length"},
    {"embedding_length", "embedding_length"},
    {"vocab_size", "vocab_size"},
    {"feed_forward_length", "feed_forward_length"},
    {"leading_dense_block_count", "leading_dense_block_count"},
    {"expert_count", "expert_count"},
    {"expert_used_count", "expert_used_count"},
    {"expert_shared_count", "expert_shared_count"},
    {"expert_feed_forward_length", "expert_feed_forward_length"},
    {"routed_latent_length", "expert_latent_length"},
    {"attention.head_count", "attention.head_count"},
    {"linear_attention.head_dimension", "kda.head_dim"},
    {"linear_attention.conv_kernel", "ssm.conv_kernel"},
    {"residual.block_size", "attn_res.block_size"},
}};
constexpr std::array<Renaming, 5> kRealKeys{{
    {"attention.layer_norm_rms_epsilon", "attention.layer_norm_rms_epsilon"},
    {"expert_weights_scale", "expert_weights_scale"},
    {"linear_attention.gate_lower_bound", "kda.gate_lower_bound"},
    {"activation.situ_beta", "activation.situ_beta"},
    {"activation.situ_linear_beta", "activation.situ_linear_beta"},
}};

class Translation {
 public:
  explicit Translation(const Model& from)
      : from_(from),
        to_{GgufMetadata(from.metadata.origin()), {}, from.dropped, from.notes},
        latent_{size("attention.head_count"),           size("attention.q_lora_rank"),
                size("attention.kv_lora_rank"),         size("attention.nope_dimension_count"),
                size("attention.rope_dimension_count"), size("attention.value_length")},
        linear_heads_(size("linear_attention.head_count")) {}

  Model run() {
    const bool has_indexer = from_.metadata.has(from_.key(kIndexerTopKKey));
    to_.metadata.set_string("general.architecture", has_indexer ? "kimi-k31" : "kimi-k3");
    for (const NamedTensor& named : from_.tensors) translate_tensor(named);
    translate_keys();
    if (has_indexer) describe_indexer();
    return std::move(to_);
  }

 private:
  uint64_t count(std::string_view key) const {
    return std::min<uint64_t>(from_.metadata.count(from_.key(key)), INT32_MAX);
  }
  // Never 0, which the shapes that are checked against it then refuse.
  uint64_t size(std::string_view key) const { return std::max<uint64_t>(count(key), 1); }

  TensorPtr checked(const std::string& name, const Shape& shape) const {
    TensorPtr tensor = from_.find(name);
    if (tensor && tensor->shape() == shape &&
        (shape.size() > 1 || tensor->exact_codec().is_float())) {
      return tensor;
    }
    fail_input(
        "{}: lacks tensor \"{}\" in the shape {} that its keys call for; write the spine again",
        from_.metadata.origin(), name, to_string(shape));
  }

  // For each layer, whether it has the tensor.
  std::vector<bool> layers_with(std::string_view role) const {
    std::vector<bool> found(std::min<uint64_t>(count("block_count"), from_.tensors.size()));
    for (size_t i = 0; i < found.size(); ++i) {
      found[i] = from_.find(fmt::format("blk.{}.{}", i, role)) != nullptr;
    }
    return found;
  }

  void translate_tensor(const NamedTensor& named) {
    const std::string block =
        named.name.starts_with("blk.") ? named.name.substr(0, named.name.find('.', 4) + 1) : "";
    const std::string role = named.name.substr(block.size());
    for (const auto& [from, to] : kFusedTensors) {
      const std::string projection = fmt::format("{}{}_proj.weight", block, from);
      if (named.name == projection) return;
      if (role != fmt::format("{}_norm.weight", from)) continue;
      const Shape shape{size("embedding_length")};
      to_.tensors.push_back(
          {fmt::format("{}{}_score.weight", block, to),
           elementwise_product(checked(named.name, shape), checked(projection, shape))});
      return;
    }
    if (role == "attn_kv_b.weight") {
      const Shape shape{latent_.heads * (latent_.own + latent_.value), latent_.latent};
      std::ranges::move(split_expansion(checked(named.name, shape), latent_, block),
                        std::back_inserter(to_.tensors));
    } else if (role == "kda_a_log.weight") {
      const Shape padded{std::max(named.tensor->columns(), linear_heads_)};
      to_.tensors.push_back(
          {block + "ssm_a", negated_exponential(checked(named.name, padded), linear_heads_)});
    } else {
      const auto* renamed = std::ranges::find(kRenamedTensors, role, &Renaming::first);
      TensorPtr tensor = named.tensor;
      if (role.ends_with("_conv.weight") && tensor->rows() != 0) {
        tensor = reshape(tensor, {1, tensor->rows(), 1, tensor->columns()});
      }
      to_.tensors.push_back(
          {renamed == kRenamedTensors.end() ? named.name : block + std::string(renamed->second),
           tensor});
    }
  }

  void translate_keys() {
    for (const auto& [from, to] : kCountKeys) to_.set_count(to, count(from));
    for (const auto& [from, to] : kRealKeys) to_.set_real(to, from_.metadata.real(from_.key(from)));
    // The model's code leaves a lone expert's weight as it is.
    to_.metadata.set_bool(
        to_.key("expert_weights_norm"),
        from_.metadata.flag(from_.key("expert_weights_norm")) && count("expert_used_count") > 1);
    to_.set_count("expert_gating_func", kSigmoidGating);
    const std::vector<bool> is_latent = layers_with("attn_kv_b.weight");
    to_.metadata.set_i32s(to_.key("attention.head_count_kv"),
                          std::vector<int32_t>(is_latent.begin(), is_latent.end()));
    to_.set_count("rope.dimension_count", latent_.shared);
    describe_latent_attention(latent_, to_);
    if (linear_heads_ == latent_.heads) return;
    to_.set_count("kda.head_count", linear_heads_);
    to_.incompatibilities.emplace_back(
        "\"linear_attn_config\" has its own number of heads, but llama.cpp takes "
        "\"num_attention_heads\" for it");
  }

  void describe_indexer() {
    for (const NamedTensor& named : to_.tensors) {
      if (named.name.ends_with(".indexer.proj.weight")) {
        to_.set_count("attention.indexer.head_count", named.tensor->rows());
      } else if (named.name.ends_with(".indexer.attn_k.weight")) {
        to_.set_count("attention.indexer.key_length", named.tensor->rows());
      }
    }
    to_.set_count(kIndexerTopKKey, count(kIndexerTopKKey));
    to_.metadata.set_bools(to_.key("attention.indexer.types"), layers_with("indexer.wk.weight"));
    // Moonshot has published no value. This is DeepSeek V3.2's, which ds4 also uses.
    to_.set_real("attention.layer_norm_epsilon", 1e-6);
  }

  const Model& from_;
  Model to_;
  LatentSizes latent_;
  uint64_t linear_heads_;
};

}  // namespace

void translate_kimi_k3(Model& model) { model = Translation(model).run(); }

}  // namespace kconv
