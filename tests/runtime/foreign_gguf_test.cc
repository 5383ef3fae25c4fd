// Keys and tensors that only other tools' GGUFs have.
#include "convert/models/gguf_model.h"
#include "tests/support/commands.h"
#include "tests/support/decoders.h"
#include "tests/support/ggufs.h"

namespace kconv {
namespace {

class OtherToolsGguf : public CommandTest<> {
 protected:
  void start_from(const std::string& source) {
    quantize(source, path("own.gguf"), {.types = {.mix = &mix_named("F32")}}, {.force = true});
    keys_ = gguf_keys(path("own.gguf"));
    tensors_ = gguf_tensors(path("own.gguf"));
  }
  void start_with(const std::string& family, const std::string& settings = "") {
    write_decoder(path("source"), family + "ForCausalLM", settings);
    start_from(path("source"));
  }
  std::string written() const {
    write_gguf(path("other.gguf"), keys_, tensors_);
    return path("other.gguf");
  }
  void expect_same_logits() const {
    EXPECT_LT(largest_difference(logits_in_steps(written()), logits_in_steps(path("own.gguf"))),
              1e-4);
  }
  std::string refusal() const {
    return failure_of(ErrorKind::kInput, [&] { logits_in_steps(written()); });
  }

  // Joins the tensors' rows, within each of `groups` matrices.
  void fuse(const std::string& name, const std::vector<std::string>& parts, size_t groups = 1) {
    RawTensor fused{"F32", tensors_.at(parts.front()).shape, ""};
    const size_t axis = groups == 1 ? 0 : 1;
    for (size_t group = 0; group < groups; ++group) {
      for (const std::string& part : parts) {
        const std::string& bytes = tensors_.at(part).bytes;
        fused.bytes += bytes.substr(group * bytes.size() / groups, bytes.size() / groups);
      }
    }
    fused.shape[axis] = 0;
    for (const std::string& part : parts) {
      fused.shape[axis] += tensors_.extract(part).mapped().shape[axis];
    }
    tensors_[name] = fused;
  }
  void fuse_attention(const std::string& ending) {
    fuse("blk.1.attn_qkv" + ending,
         {"blk.1.attn_q" + ending, "blk.1.attn_k" + ending, "blk.1.attn_v" + ending});
  }
  void expect_same_parts() const {
    const GgufModel gguf = read_gguf(system_files(), written());
    Model model = model_of(gguf, Checks::kFloats);
    normalize_tensors(model);
    const RawTensors own = gguf_tensors(path("own.gguf"));
    ASSERT_EQ(model.tensors.size(), own.size());
    for (const auto& [name, tensor] : model.tensors) {
      EXPECT_EQ(tensor->shape(), own.at(name).shape) << name;
      EXPECT_TRUE(values_of(*tensor) == own.at(name).as<float>()) << name;
    }
  }

  GgufMetadata keys_;
  RawTensors tensors_;
};

TEST_F(OtherToolsGguf, FusedBiasesComeApart) {
  start_with("Qwen2");
  fuse_attention(".weight");
  fuse_attention(".bias");
  expect_same_logits();
  expect_same_parts();
}

TEST_F(OtherToolsGguf, FusedTensorsRunAndAreCalibratedUnderTheirOwnNames) {
  start_with("Qwen3Moe");
  fuse_attention(".weight");
  fuse("blk.1.ffn_gate_up_exps.weight", {"blk.1.ffn_gate_exps.weight", "blk.1.ffn_up_exps.weight"},
       3);
  expect_same_logits();
  expect_same_parts();

  write_file(path("text"), read_file(data_path("README.md")));
  for (const char* name : {"own", "other"}) {
    succeeds(fmt::format("krun imatrix -m {0}.gguf -f text -c 32 --chunks 1 -o {0}.imatrix", name));
  }
  const RawTensors own = gguf_tensors(path("own.imatrix"));
  const RawTensors other = gguf_tensors(path("other.imatrix"));
  EXPECT_TRUE(other.at("blk.1.attn_qkv.weight.in_sum2") == own.at("blk.1.attn_q.weight.in_sum2"));
  EXPECT_TRUE(other.at("blk.1.ffn_gate_up_exps.weight.counts") ==
              own.at("blk.1.ffn_up_exps.weight.counts"));
  succeeds("krun imatrix -m other.gguf -f text -c 32 --chunks 2 --covariance -o full.imatrix");
  succeeds("kconv quantize other.gguf small.gguf --type Q4_0 --imatrix full.imatrix");
}

TEST_F(OtherToolsGguf, ZeroMeansThatAKeyIsNotSet) {
  start_with("Mixtral");
  for (const char* key : {"expert_gating_func", "expert_group_count", "expert_group_used_count"}) {
    keys_.set_u32(fmt::format("llama.{}", key), 0);
  }
  keys_.set_f32("llama.expert_weights_scale", 0);
  keys_.set_f32("llama.rope.scaling.factor", 0);
  expect_same_logits();
}

TEST_F(OtherToolsGguf, AYarnAttentionFactorOf1IsAmbiguous) {
  start_with("Qwen3", R"("rope_scaling": {"type": "yarn", "factor": 4})");
  keys_.set_f32("qwen3.rope.scaling.yarn_attn_factor", 1);
  EXPECT_THAT(refusal(), HasSubstr("yarn_attn_factor"));
}

TEST_F(OtherToolsGguf, YarnBetasOfZeroAreTheDefaults) {
  start_with("Qwen3", R"("rope_scaling": {"type": "yarn", "factor": 4})");
  keys_.set_f32("qwen3.rope.scaling.yarn_beta_fast", 0);
  keys_.set_f32("qwen3.rope.scaling.yarn_beta_slow", 0);
  expect_same_logits();
}

// These are the keys that llama.cpp's converter writes for such a config.
TEST_F(OtherToolsGguf, AYarnAttentionFactorCountsBesideDeepSeeksMultiplier) {
  const std::string source = copy_of("kimi-k2");
  replace_in_file(source + "/config.json", "\"mscale\"", R"("attention_factor": 1.3, "mscale")");
  start_from(source);
  keys_.remove_if([](std::string_view key) { return key.ends_with("scaling.attn_factor"); });
  keys_.set_f32("deepseek2.rope.scaling.yarn_attn_factor", 1.3F);
  keys_.set_f32("deepseek2.rope.scaling.yarn_log_multiplier", 0.1F);
  expect_same_logits();
}

TEST_F(OtherToolsGguf, YarnExtendsAContextThatWasLeftAtItsOriginalLength) {
  start_with("Qwen3", R"("rope_scaling": {"type": "yarn", "factor": 4})");
  const uint64_t original = keys_.count("qwen3.rope.scaling.original_context_length");
  keys_.set_u32("qwen3.context_length", original);
  EXPECT_EQ(trained_context(Model{keys_}), 4 * original);
}

TEST_F(OtherToolsGguf, RopeFactorsMultiplyTheScaling) {
  start_with("Llama", R"("rope_scaling": {"type": "linear", "factor": 8})");
  keys_.set_f32("llama.rope.scaling.factor", 2);
  tensors_["rope_freqs.weight"] = float_tensor(kF32, {4}, std::vector(4, 4.0F));
  expect_same_logits();
}

TEST_F(OtherToolsGguf, WhatLogitsDoNotDependOnIsPassedOver) {
  start_with("Qwen3");
  keys_.set_u32("qwen3.block_count", 3);
  keys_.set_u32("qwen3.nextn_predict_layers", 1);
  for (const char* name : {"blk.2.nextn.enorm.weight", "blk.0.attn_k.k_scale",
                           "blk.0.attn_v.v_scale", "blk.0.ffn_up.input_scale"}) {
    tensors_[name] = noise_tensor({1});
  }
  expect_same_logits();
  tensors_["blk.3.attn_norm.weight"] = noise_tensor({32});
  EXPECT_THAT(refusal(), HasSubstr("blk.3.attn_norm.weight\" has no place"));
}

TEST_F(OtherToolsGguf, F8MatricesRunWithoutAScale) {
  start_with("Llama");
  RawTensor codes{"F8_E4M3", {768, 32}, ""};
  std::vector<float> values;
  for (uint64_t i = 0; i < element_count(codes.shape); ++i) {
    codes.bytes += i % 7 < 3 ? '\x30' : '\xB8';
    values.push_back(i % 7 < 3 ? 0.5F : -1.0F);
  }
  tensors_["token_embd.weight"] = tensors_["output.weight"] =
      float_tensor(kF32, codes.shape, values);
  const std::vector<float> expected = logits_in_steps(written());
  tensors_["token_embd.weight"] = tensors_["output.weight"] = codes;
  EXPECT_LT(largest_difference(logits_in_steps(written()), expected), 1e-4);
  expect_refusal("kconv quantize other.gguf q.gguf --type Q4_0", 2, "is F8_E4M3 already");
}

TEST_F(OtherToolsGguf, KeysThatKrunDoesNotApplyAreRefusedByName) {
  start_from(data_path("kimi-k2"));
  const GgufMetadata own = keys_;
  keys_.set_bool("deepseek2.attention.causal", false);
  EXPECT_THAT(refusal(), HasSubstr("attention.causal"));
  for (const std::string key : {"attention.temperature_scale", "rope.scaling.yarn_ext_factor"}) {
    keys_ = own;
    keys_.set_f32("deepseek2." + key, 0.5F);
    EXPECT_THAT(refusal(), HasSubstr(key));
  }
}

TEST_F(OtherToolsGguf, LayersThatAKeyListsAreNotRenumbered) {
  start_with("Qwen3");
  keys_.set_strings("prism.hadamard.weight_names", std::vector<std::string>{"blk.1.ffn_up.weight"});
  written();
  expect_refusal("kconv quantize other.gguf q.gguf --prune-layers 0", 3, "hadamard.weight_names");
}

}  // namespace
}  // namespace kconv
