#include <sstream>

#include "formats/gguf.h"
#include "formats/vocabulary/vocabulary.h"
#include "tests/support/files.h"
#include "tests/support/jobs.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

Json json_file(const std::string& path) { return Json::parse(read_file(path), path); }

using Dequant = ScratchTest;

TEST_F(Dequant, MatchesEveryHashOfTheTinyK2) {
  dequant(data_path("kimi-k2"), path("out"), {.max_shard_bytes = 3'000'000});
  const RawTensors tensors = read_tensors(path("out"));
  const Json expected = json_file(data_path("kimi-k2/expected_sha256.json"));
  ASSERT_EQ(tensors.size(), expected.keys().size());
  for (const auto& [name, tensor] : tensors) {
    EXPECT_EQ(tensor.dtype, expected[name]["dtype"].text()) << name;
    EXPECT_EQ(JsonWriter().value(tensor.shape).finish(),
              JsonWriter().value(expected[name]["shape"]).finish())
        << name;
    EXPECT_EQ(sha256(bytes_of(tensor.bytes)), expected[name]["sha256"].text()) << name;
  }
  const Checkpoint written(system_files(), path("out"));
  EXPECT_EQ(written.shards().size(), 5);
  for (const InputFile* shard : written.shards()) EXPECT_LE(shard->status.size_bytes, 3'000'000);
}

TEST_F(Dequant, CorrectsTheConfigAndCopiesCompanions) {
  const std::string source = copy_of("kimi-k2");
  write_file(source + "/empty.md", "");
  write_file(source + "/quantize_config.json", "{}");
  dequant(source, path("out"), {.dtype = &kF16});
  const Json config = json_file(path("out/config.json"));
  EXPECT_TRUE(config["quantization_config"].is_null());
  EXPECT_EQ(config["torch_dtype"].text(), "float16");
  EXPECT_EQ(config["model_type"].text(), "deepseek_v3");
  EXPECT_EQ(config["rms_norm_eps"].text(), "1e-05");
  for (const char* name : {"/tiktoken.model", "/chat_template.jinja", "/empty.md"}) {
    EXPECT_EQ(read_file(path("out") + name), read_file(source + name));
  }
  EXPECT_FALSE(exists(path("out/quantize_config.json")));
  const RawTensors tensors = read_tensors(path("out"));
  EXPECT_EQ(tensors.at("lm_head.weight").dtype, "F16");
  EXPECT_EQ(tensors.at("model.layers.1.mlp.gate.e_score_correction_bias").dtype, "F32");

  write_file(source + "/configuration_deepseek.py", "");
  dequant(source, path("with-code"));
  EXPECT_EQ(json_file(path("with-code/config.json"))["model_type"].text(), "kimi_k2");
}

TEST_F(Dequant, PassesAnyPlainTensorThrough) {
  const RawTensors tensors{{"flags", {"BOOL", {3}, "\1\1\1"}},
                           {"ids", {"I64", {1}, "12345678"}},
                           {"nothing", {"F32", {0, 4}, ""}},
                           {"scalar", noise_tensor({})},
                           {"long", noise_tensor({5'000'001})}};
  write_tensors(path("a.safetensors"), tensors);
  dequant(path("a.safetensors"), path("out"));
  EXPECT_TRUE(read_tensors(path("out")) == tensors);
}

TEST_F(Dequant, RefusesWhatTheTypeCannotHold) {
  write_tensors(path("a.safetensors"),
                {{"t", float_tensor(kF32, {2}, std::array{1.0F, 65520.0F})}});
  EXPECT_THAT(failure_of(ErrorKind::kInput,
                         [&] { dequant(path("a.safetensors"), path("out"), {.dtype = &kF16}); }),
              HasSubstr(R"(tensor "t" holds 65520, which is too large for F16)"));
}

TEST_F(Dequant, RefusesPackedTensorsWithoutTheirConfig) {
  const std::string source = copy_of("encodings/ct-int4-g32");
  remove_path(source + "/config.json");
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { dequant(source, path("out")); }),
              HasSubstr("quantized module"));
}

class Quantize : public ScratchTest {
 protected:
  std::map<std::string, std::string_view> types_for(const QuantizeOptions& options) {
    quantize(data_path("kimi-k2"), path("t.gguf"), options, {.force = true});
    std::map<std::string, std::string_view> types;
    for (const GgufTensor& tensor : read_gguf(system_files(), path("t.gguf")).tensors) {
      types[tensor.name] = tensor.codec->name;
    }
    return types;
  }

  std::string refusal(const std::string& source) {
    return failure_of(ErrorKind::kInput,
                      [&] { quantize(source, path("refused.gguf"), {}, {.force = true}); });
  }
};

TEST_F(Quantize, WritesTheKeysThatLlamaCppNeeds) {
  quantize(data_path("kimi-k2"), path("a.gguf"));
  const GgufMetadata metadata = read_gguf(system_files(), path("a.gguf")).metadata;
  for (const auto& [key, value] :
       std::map<std::string, uint64_t>{{"attention.head_count_kv", 1},
                                       {"attention.key_length", 160},
                                       {"attention.value_length", 128},
                                       {"attention.key_length_mla", 128},
                                       {"attention.value_length_mla", 64},
                                       {"rope.dimension_count", 32},
                                       {"expert_gating_func", 2},
                                       {"rope.scaling.original_context_length", 64}}) {
    EXPECT_EQ(metadata.count("deepseek2." + key), value) << key;
  }
  EXPECT_FLOAT_EQ(metadata.real("deepseek2.rope.scaling.yarn_log_multiplier"), 0.1F);
  EXPECT_EQ(metadata.count("general.file_type"), 2);

  const Vocabulary vocabulary = read_vocabulary(metadata);
  EXPECT_EQ(vocabulary.tokens.at(534), "<think>");
  EXPECT_EQ(vocabulary.types.at(534), kUserDefinedToken);
  EXPECT_EQ(vocabulary.types.at(514), kControlToken);
  EXPECT_EQ(vocabulary.special_ids.at("eos"), 514);
  EXPECT_EQ(vocabulary.merges.size(), 256);
  EXPECT_EQ(vocabulary.chat_templates.at("default"),
            read_file(data_path("kimi-k2/chat_template.jinja")));
}

TEST_F(Quantize, ChoosesTypesByTheMixsRules) {
  auto types = types_for({.types = {.mix = &mix_named("q4_k")}});
  EXPECT_EQ(types["output.weight"], "Q6_K");
  EXPECT_EQ(types["token_embd.weight"], "Q4_K");
  EXPECT_EQ(types["blk.0.ffn_down.weight"], "Q4_K");
  // The mix has Q6_K for these INT4 experts.
  EXPECT_EQ(types["blk.2.ffn_down_exps.weight"], "Q4_0");
  EXPECT_EQ(types["blk.0.attn_q_b.weight"], "Q5_0");
  EXPECT_EQ(types["blk.1.ffn_gate_inp.weight"], "F32");
  EXPECT_EQ(types_for({.types = {.mix = &mix_named("Q4_K_M"), .is_pure = true}})["output.weight"],
            "Q4_K");
  types = types_for({});
  EXPECT_EQ(types["blk.1.ffn_up_exps.weight"], "Q4_0");
  EXPECT_EQ(types["blk.1.attn_k_b.weight"], "BF16");
  EXPECT_EQ(types["output_norm.weight"], "F32");
}

TEST_F(Quantize, SplitsWithinTheLimitAndKeepsTheTensors) {
  quantize(data_path("kimi-k2"), path("whole.gguf"));
  quantize(data_path("kimi-k2"), path("s.gguf"), {.splits = {.most_bytes = 3'000'000}});
  const GgufModel whole = read_gguf(system_files(), path("whole.gguf"));
  const GgufModel split = read_gguf(system_files(), path("s-00002-of-00003.gguf"));
  for (const auto& input : split.inputs) EXPECT_LE(input->status.size_bytes, 3'000'000);
  ASSERT_EQ(split.tensors.size(), whole.tensors.size());
  for (size_t i = 0; i < whole.tensors.size(); ++i) {
    EXPECT_EQ(sha256(MappedSource().view(split.tensors[i].data)),
              sha256(MappedSource().view(whole.tensors[i].data)));
  }
}

TEST_F(Quantize, CountsScalesThatF16CannotHold) {
  const std::string source = copy_of("kimi-k2");
  const std::string scales = "model.layers.1.mlp.experts.3.up_proj.weight_scale";
  EXPECT_EQ(quantize(source, path("exact.gguf")).inexact_scales, 0);
  patch_tensor(source, scales,
               float_tensor(kBF16, {}, std::array{0x1.02p-20F, 0x1p-20F, 0x1.8p-25F}).bytes);
  EXPECT_EQ(quantize(source, path("a.gguf")).inexact_scales, 2);
  EXPECT_EQ(quantize(source, path("a.gguf")).inexact_scales, 2);
  patch_tensor(source, scales, float_tensor(kBF16, {}, std::array{1e6F}).bytes);
  EXPECT_THAT(refusal(source), AllOf(HasSubstr(scales), HasSubstr("too large for a Q4_0 scale")));
}

TEST_F(Quantize, AccountsForEveryTensor) {
  const std::string module = "model.layers.2.mlp.experts.11.down_proj.weight";
  const std::vector<std::pair<std::function<void(RawTensors&)>, std::string>> cases{
      {[](RawTensors& t) { t.erase("model.norm.weight"); }, R"(lacks tensor "model.norm.weight")"},
      {[](RawTensors& t) { t["model.extra"] = noise_tensor({2}); },
       R"(tensor "model.extra" has no place)"},
      {[](RawTensors& t) { t["lm_head.weight"].shape = {256, 768}; },
       "but the config calls for [768, 256]"},
      {[&](RawTensors& t) { t.erase(module + "_scale"); }, "has no weight_scale"},
      {[&](RawTensors& t) { t[module + "_scale"].shape = {512, 4}; },
       "does not suit codes of I32 [256, 32]"},
      {[&](RawTensors& t) { t[module + "_shape"].bytes[4] = 1; }, "says [256, 257]"},
      {[&](RawTensors& t) { t[module + "_scale"].bytes.replace(18, 2, "\xC0\x7F"); },
       "NaN or infinity at row 1, column 1"},
  };
  const std::string source = copy_of("kimi-k2");
  for (const auto& [edit, message] : cases) {
    edit_tensors(source, edit);
    EXPECT_THAT(refusal(source), HasSubstr(message));
    remove_path(source);
    copy_of("kimi-k2");
  }
  edit_tensors(source, cases.front().first);
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { dequant(source, path("out")); }),
              HasSubstr(cases.front().second));
}

TEST_F(Quantize, RefusesSettingsThatGgufCannotExpress) {
  const std::string config = copy_of("kimi-k2") + "/config.json";
  for (const auto& [from, to, message] : std::vector<std::array<std::string, 3>>{
           {"silu", "gelu", R"("hidden_act" is "gelu")"},
           {"yarn", "longrope", R"("type" is "longrope")"},
           {"DeepseekV3ForCausalLM", "Other", R"(architecture "Other" is not supported)"},
           {R"("n_group": 1)", R"("n_group": 5)", "a divisor of n_routed_experts"},
           {R"("kv_lora_rank": 128)", R"("kv_lora_rank": 1.5)", R"("kv_lora_rank" is 1.5)"}}) {
    replace_in_file(config, from, to);
    EXPECT_THAT(refusal(path("source")), AllOf(HasSubstr("config.json: "), HasSubstr(message)));
    replace_in_file(config, to, from);
  }
}

TEST_F(Quantize, RefusesAnEmptyVocabulary) {
  write_file(copy_of("kimi-k2") + "/tiktoken.model", "");
  EXPECT_THAT(refusal(path("source")), HasSubstr("tiktoken.model: has 0 tokens"));
}

}  // namespace
}  // namespace kconv
