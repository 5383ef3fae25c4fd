#include "convert/recipes/roles.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "convert/text.h"

namespace kconv {
namespace {

// The first part that a name contains decides.
constexpr std::array<std::pair<std::string_view, Role>, 10> kRoles{{
    {"attn_qkv.weight", Role::kValue},
    {"attn_qkv_gate.weight", Role::kValue},
    {"attn_kv_b.weight", Role::kValue},
    {"attn_v.weight", Role::kValue},
    {"attn_k.weight", Role::kKey},
    {"attn_q.weight", Role::kQuery},
    {"attn_output.weight", Role::kAttentionOutput},
    {"ffn_up", Role::kUp},
    {"ffn_gate", Role::kGate},
    {"ffn_down", Role::kDown},
}};

// Parts of the names of matrices that are tiny, or that llama.cpp uses in ways that need floats.
constexpr auto kPlainParts = std::to_array<std::string_view>({
    "_norm.weight",
    "ffn_gate_inp.weight",
    "ffn_gate_tid2eid.weight",
    "engram_gate.weight",
    "ssm_conv1d",
    "shortconv.conv.weight",
    "attn_rel_b.weight",
    "indexer.k_proj.weight",
    "indexer.q_proj.weight",
    // Gemma 3n
    "altup",
    "laurel",
    "per_layer_model_proj",
    // RWKV
    "time_mix_first.weight",
    "time_mix_w0.weight",
    "time_mix_w1.weight",
    "time_mix_w2.weight",
    "time_mix_v0.weight",
    "time_mix_v1.weight",
    "time_mix_v2.weight",
    "time_mix_a0.weight",
    "time_mix_a1.weight",
    "time_mix_a2.weight",
    "time_mix_g1.weight",
    "time_mix_g2.weight",
    "time_mix_decay_w1.weight",
    "time_mix_decay_w2.weight",
    "time_mix_lerp_fused.weight",
    // Vision and audio
    ".position_embd",
    ".patch_embd",
    ".patch_merger",
    ".rel_pos",
    "sam.pos_embd",
    "sam.neck.",
    "sam.net_",
    "conv_dw",
    "conv2d_spatial.weight",
    "^a.conv1d.",
    "^a.gen.wav.quant.",
    "a.rvq.codebook",
    "mm.a.code_embd",
});

// What llama-quantize does besides for single architectures, by parts of the tensors' names.
struct Exceptions {
  std::vector<std::string_view> architectures;
  std::vector<std::string_view> plain_parts;
  std::vector<std::string_view> q8_parts;
};

const std::vector<Exceptions>& all_exceptions() {
  static const std::vector<Exceptions> rows{
      {{"glm5-next"},
       {"hc_", "indexer.attn_q_b", "indexer.attn_k", "indexer.proj", "indexer_compressor_gate",
        "indexer_compressor_ape", "ssm_f_a.weight", "ssm_f_b.weight", "ssm_g_a.weight",
        "ssm_g_b.weight", "ssm_beta.weight", "attn_kv_a_mqa.weight", "attn_k_b.weight",
        "attn_v_b.weight"},
       {"attn_q_a", "attn_q_b", "nextn.eh_proj"}},
      {{"inkling2", "inkling2_loop"},
       {"_conv.weight", "_clip.weight", "_res_query.weight", "attn_rel_bias.weight", ".loop_"}},
      // These choose which positions are attended to, so rounding them changes more than a sum.
      {{"kimi-k31"}, {".indexer."}},
      {{"limite"}, {"attn_gate.weight", "attn_ve_gate.weight", "mudd_"}},
      {{"metis16"},
       {"^depth_mem_", "^cont_", "stream_embd", "attn_pass_lora", "ffn_exp_embd", "hc_"}},
      {{"muse-spark"}, {}, {"ffn_latent", "attn_gate.weight"}},
      {{"vllm-decision2"}, {"^decision."}},
      {{"xing4_0"}, {"hc_"}},
      {{"zaya1"}, {"ffn_router_", "cca_conv_grp"}},
  };
  return rows;
}

// A part that starts with ^ must start the name.
bool has_part(std::string_view name, std::span<const std::string_view> parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) {
    return part.starts_with('^') ? name.starts_with(part.substr(1)) : contains(name, part);
  });
}

bool is_exception(std::string_view name, std::string_view architecture,
                  std::vector<std::string_view> Exceptions::* parts) {
  return std::ranges::any_of(all_exceptions(), [&](const Exceptions& row) {
    return std::ranges::count(row.architectures, architecture) != 0 && has_part(name, row.*parts);
  });
}

}  // namespace

Role role_of(std::string_view name) {
  if (name == "output.weight") return Role::kOutput;
  if (name == "token_embd.weight" || name == "per_layer_token_embd.weight") return Role::kEmbedding;
  for (const auto& [part, role] : kRoles) {
    if (contains(name, part)) return role;
  }
  return Role::kOther;
}

bool is_routed_expert(std::string_view name) { return contains(name, "exps."); }

LayerName::LayerName(std::string_view name) : rest(name) {
  if (!name.starts_with("blk.")) return;
  uint64_t number = 0;
  const auto [stop, error] = std::from_chars(name.begin() + 4, name.end(), number);
  if (error != std::errc() || stop == name.end() || *stop != '.') return;
  layer = number;
  rest = {stop + 1, name.end()};
}

bool stays_f32(const NamedTensor& named) {
  const std::string_view rest = LayerName(named.name).rest;
  const std::string_view module = rest.substr(0, rest.rfind('.'));
  return named.tensor->shape().size() < 2 || module == "ffn_gate_inp" ||
         module == "position_embd" || module == "indexer.proj" || contains(module, "_conv");
}

bool is_quantizable(const NamedTensor& named, std::string_view architecture) {
  const std::string_view name = named.name;
  return named.tensor->rows() > 1 && named.tensor->yields(kF32) && name.ends_with("weight") &&
         name != "position_embd.weight" && name != "token_types.weight" &&
         !has_part(name, kPlainParts) &&
         !is_exception(name, architecture, &Exceptions::plain_parts);
}

bool needs_q8_0(std::string_view name, std::string_view architecture) {
  return is_exception(name, architecture, &Exceptions::q8_parts);
}

}  // namespace kconv
