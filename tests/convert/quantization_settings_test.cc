// Whatever a quantizer leaves in a checkpoint is applied, harmless, or refused by name.
#include <array>

#include "convert/tensor_scales.h"
#include "tests/support/files.h"
#include "tests/support/jobs.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

class QuantizerOutput : public ScratchTest {
 protected:
  void start_from(const std::string& fixture) {
    source_ = copy_of("encodings/" + fixture, std::to_string(++copies_));
  }
  void set_settings(const std::string& members) const {
    write_file(source_ + "/config.json", "{\"quantization_config\": {" + members + "}}");
  }
  void add_setting(const std::string& member) const {
    replace_in_file(source_ + "/config.json", "\"quant_method\"", member + ", \"quant_method\"");
  }
  void start_with(const std::string& members, const RawTensors& tensors) {
    source_ = path(std::to_string(++copies_));
    set_settings(members);
    write_tensors(source_ + "/model.safetensors", tensors);
  }

  bool gives_golden() const {
    dequant(source_, source_ + "-out");
    return read_tensors(source_ + "-out") == read_tensors(source_ + "/expected.safetensors");
  }
  std::vector<float> unpacked(const std::string& name) const {
    dequant(source_, source_ + "-out", {.dtype = &kF32});
    return read_tensors(source_ + "-out").at(name).as<float>();
  }
  std::string refusal() const {
    return failure_of(ErrorKind::kInput, [&] { dequant(source_, source_ + "-out"); });
  }

  static RawTensor floats(Shape shape, const std::vector<float>& values) {
    return float_tensor(kF32, std::move(shape), values);
  }
  // Each code is 2.
  static RawTensor twos(const Shape& shape) {
    return {"F8_E4M3", shape, std::string(element_count(shape), '\x40')};
  }

  std::string source_;
  int copies_ = 0;
};

TEST_F(QuantizerOutput, AnUnknownKeyIsRefusedUnlessItIsOff) {
  for (const std::string fixture : {"ct-int4-g32", "fp8-block", "modelopt-nvfp4", "gpt-oss-mxfp4",
                                    "gptq-v2-int4", "awq-gemm"}) {
    start_from(fixture);
    add_setting(R"("smoothing": 0.5)");
    EXPECT_THAT(refusal(), HasSubstr("\"smoothing\" set to 0.5")) << fixture;
    start_from(fixture);
    add_setting(R"("a": null, "b": false, "c": {}, "damp_percent": 0.1, "meta": {"d": 1})");
    EXPECT_TRUE(gives_golden()) << fixture;
  }
}

TEST_F(QuantizerOutput, AZeroPointOfZeroKeepsNoFp8FromItsRepack) {
  start_with(R"("quant_method": "compressed-tensors", "format": "float-quantized",
      "config_groups": {"g": {"targets": ["Linear"], "weights":
      {"type": "float", "num_bits": 8, "strategy": "tensor"}}})",
             {{"m.weight", twos({2, 32})},
              {"m.weight_scale", floats({1}, {3})},
              {"m.weight_zero_point", floats({1}, {0})}});
  const Checkpoint checkpoint(system_files(), source_);
  // llama.cpp's gpt2.cpp applies the scale of a head too.
  Model model;
  model.metadata.set_string("general.architecture", "gpt2");
  model.tensors.push_back({"output.weight", Weights(checkpoint).find("m.weight")->tensor});
  split_off_scales(model, false);
  EXPECT_EQ(model.find("output.weight")->native_codec(), kF8_E4M3);
  EXPECT_NE(model.find("output.scale"), nullptr);
}

TEST_F(QuantizerOutput, SparsityAloneLeavesFloatsAsTheyAre) {
  start_with(R"("sparsity_config": {"format": "dense"})", {{"m.weight", floats({1, 2}, {0, 3})}});
  EXPECT_THAT(unpacked("m.weight"), testing::ElementsAre(0, 3));
}

TEST_F(QuantizerOutput, SettingsThatOutlivedTheirPackingAreIgnored) {
  start_with(R"("quant_method": "exl2")", {{"m.weight", floats({1, 2}, {1, 3})}});
  EXPECT_THAT(unpacked("m.weight"), testing::ElementsAre(1, 3));
  start_with("", {{"m.weight", floats({1, 2}, {1, 3})}});
  write_file(source_ + "/quant_config.json", R"({"version": "GEMV", "w_bit": 4})");
  EXPECT_THAT(unpacked("m.weight"), testing::ElementsAre(1, 3));
}

// As GPTQModel 5.6, AutoRound 0.14 and earlier ModelOpts write them.
TEST_F(QuantizerOutput, KeysThatSayHowItWasMadeAreHarmless) {
  for (const auto& [fixture, member] : std::vector<std::array<std::string, 2>>{
           {"gptq-v2-int4", R"("pack_impl": "cpu")"},
           {"gptq-v2-int4", R"("iters": 0, "model_free": true)"},
           {"modelopt-nvfp4", R"("quant_library": "modelopt")"}}) {
    start_from(fixture);
    add_setting(member);
    EXPECT_TRUE(gives_golden()) << member;
  }
}

TEST_F(QuantizerOutput, KeysBelowTheTopAreCheckedToo) {
  for (const auto& [fixture, member, message] : std::vector<std::array<std::string, 3>>{
           {"gptq-v2-int4", R"("adapter": {"name": "lora"})", "\"adapter\""},
           {"gptq-v2-int4", R"("dynamic": {"+:.*": {"adapter": {"rank": 8}}})", "\"adapter\""},
           {"gptq-v2-int4", R"("extra_config": {"m": {"data_type": "nf4"}})", "\"nf4\""},
           {"gptq-v2-int4", R"("rotation": "learned")", "\"learned\""},
           {"gptq-v2-int4", R"("rotation": "random")", "no power of two"},
           {"fp8-block", R"("weight_scale_semantics": "log")", "\"log\""},
           {"fp8-block", R"("dynamic": {"+:.*": {"weight_block_size": [8, 8]}})", "[8,"},
           {"modelopt-nvfp4", R"("quantized_layers": {"m": {"quant_algo": "W4A8_AWQ"}})",
            "W4A8"}}) {
    start_from(fixture);
    add_setting(member);
    EXPECT_THAT(refusal(), HasSubstr(message)) << member;
  }
  start_from("ct-int4-g32");
  replace_in_file(source_ + "/config.json", "\"num_bits\"", R"("codebook": 2, "num_bits")");
  EXPECT_THAT(refusal(), HasSubstr("\"codebook\""));
}

TEST_F(QuantizerOutput, TheQuantizersOwnFileCountsBesideTheConfig) {
  for (const auto& [text, message] : std::vector<std::array<std::string, 2>>{
           {R"({"adapter": {"rank": 8}})", "quantize_config.json: quantization with \"adapter\""},
           {R"({"rotation": "hadamard"})", "\"rotation\""},
           {R"({"checkpoint_format": "gptq"})", "correct the one that is wrong"}}) {
    start_from("gptq-v2-int4");
    write_file(source_ + "/quantize_config.json", text);
    EXPECT_THAT(refusal(), HasSubstr(message));
  }
}

TEST_F(QuantizerOutput, OnlyTransformsThatAreFoldedInPass) {
  for (const std::string place : {"weight_output", "input"}) {
    start_from("ct-int4-g32");
    replace_in_file(source_ + "/config.json", "\"version\"",
                    R"("transform_config": {"config_groups": {"R1": {"apply": [{"location": ")" +
                        place + R"("}]}}}, "version")");
    if (place == "input") {
      EXPECT_THAT(refusal(), HasSubstr("transform_config"));
    } else {
      EXPECT_TRUE(gives_golden());
    }
  }
}

TEST_F(QuantizerOutput, NoPartOfAQuantizationPassesAsPlain) {
  const RawTensor bytes{"U8", {2, 2}, "abcd"};
  for (const auto& [name, tensor] :
       RawTensors{{"model.layers.0.mlp.down_proj.smooth", floats({1}, {2})},
                  {"model.layers.0.mlp.experts.gate_up_proj", bytes},
                  {"model.layers.0.mlp.experts.w13", bytes},
                  {"model.layers.0.mlp.experts.w2_weight_scale", floats({1}, {2})},
                  {"model.layers.0.other.weight.absmax", floats({1}, {2})}}) {
    start_from("awq-gemm");
    edit_tensors(source_, [&, &key = name, &value = tensor](RawTensors& all) { all[key] = value; });
    EXPECT_THAT(refusal(), HasSubstr(name));
  }
}

TEST_F(QuantizerOutput, BitsAndBytesIsRefusedIfAnyWeightIsStillPacked) {
  start_with(R"("load_in_4bit": true)",
             {{"m.weight", noise_tensor({8, 1})}, {"m.weight.absmax", floats({1}, {2})}});
  EXPECT_THAT(refusal(), HasSubstr("\"bitsandbytes\" is not supported"));
}

TEST_F(QuantizerOutput, SymmetricZeroPointsOverruleTheLabelAtEveryWidth) {
  for (const unsigned bits : {2, 3, 4, 8}) {
    for (const unsigned stored : {1U << (bits - 1), (1U << (bits - 1)) - 1}) {
      std::string zeros(size_t{4} * bits, '\0');
      for (unsigned bit = 0; bit < 32 * bits; ++bit) {
        zeros[bit / 8] = static_cast<char>(zeros[bit / 8] | (stored >> bit % bits & 1) << bit % 8);
      }
      for (const std::string label : {"gptq", "gptq_v2"}) {
        start_with(
            fmt::format(R"("quant_method": "gptq", "bits": {}, "format": "{}")", bits, label),
            {{"m.qweight", {"I32", {bits, 32}, std::string(size_t{128} * bits, '\0')}},
             {"m.qzeros", {"I32", {1, bits}, zeros}},
             {"m.scales", floats({1, 32}, std::vector<float>(32, 1))}});
        EXPECT_THAT(unpacked("m.weight"), testing::Each(-(1 << (bits - 1)))) << bits << label;
      }
    }
  }
}

TEST_F(QuantizerOutput, ReorderedGptqNeedsItsGroups) {
  start_from("gptq-v1-int4-actorder");
  edit_tensors(source_, [](RawTensors& all) { all.erase("model.layers.0.mlp.down_proj.g_idx"); });
  EXPECT_THAT(refusal(), HasSubstr("has no g_idx"));
}

TEST_F(QuantizerOutput, Q4_1KeepsCodesThatHaveZeroPoints) {
  start_from("awq-gemm");
  const Checkpoint checkpoint(system_files(), source_);
  const Weights weights(checkpoint);
  const Tensor& tensor = *std::ranges::find_if(weights.all(), &Weight::is_packed)->tensor;
  std::vector<uint8_t> blocks(kQ4_1.bytes_for(tensor.whole().weights()));
  const FetchingSource source;
  ReadContext context{source};
  read_as(tensor, tensor.whole(), kQ4_1, context, blocks);
  const std::vector<float> exact = fetch_values(tensor, tensor.whole());
  std::vector<float> found(exact.size());
  kQ4_1.decode(blocks, found);
  for (size_t i = 0; i < exact.size(); ++i) {
    const float step = from_f16(load<uint16_t>(&blocks[i / 32 * kQ4_1.block_bytes]));
    ASSERT_NEAR(found[i], exact[i], std::abs(step) / 100) << i;
  }
}

TEST_F(QuantizerOutput, AutoRoundHasThePackingThatItNames) {
  const std::string start = R"("quant_method": "auto-round", "bits": 4, "group_size": 32,
      "sym": false, "extra_config": {"lm_head": {"bits": 16, "data_type": "float"}},
      "packing_format": )";
  for (const auto& [fixture, packing] : std::vector<std::array<std::string, 2>>{
           {"awq-gemm", "\"auto_round:auto_awq\""},
           {"gptq-v2-int4", "\"auto_round\""},
           {"gptq-v2-int4", "\"auto_round:exllamav2\""},
           {"gptq-v1-int4-zero-borrow", "\"gptq:exllamav2\""},
           {"gptq-v1-int4-zero-borrow", "\"auto_round:auto_gptq\""}}) {
    start_from(fixture);
    set_settings(start + packing);
    EXPECT_TRUE(gives_golden()) << packing;
  }
  set_settings(start + "\"auto_round:llm_compressor\"");
  EXPECT_THAT(refusal(), HasSubstr("\"packing_format\""));
}

// The settings are those that AutoRound 0.16 writes, in both places.
TEST_F(QuantizerOutput, AutoRoundsFp8IsPlainFp8) {
  const std::string members = R"("bits": 8, "data_type": "fp", "group_size": [128, 128],
      "sym": true, "act_bits": 8, "act_data_type": "fp", "autoround_version": "0.16.1",
      "extra_config": {"lm_head": {"bits": 16, "data_type": "float", "act_bits": 16}})";
  start_from("fp8-block");
  add_setting(members);
  write_file(source_ + "/quantization_config.json", R"({"quant_method": "fp8", )" + members + "}");
  EXPECT_TRUE(gives_golden());
  start_from("fp8-block");
  add_setting(R"("extra_config": {"m": {"bits": 4, "data_type": "int"}})");
  EXPECT_THAT(refusal(), HasSubstr("\"int\""));
}

TEST_F(QuantizerOutput, Fp8HasAScaleForEachStackMatrixOrRow) {
  const std::string model_opt = R"("quant_method": "modelopt", "quant_algo": "FP8")";
  start_with(model_opt, {{"up_proj", twos({2, 2, 1})}, {"up_proj_weight_scale", floats({}, {3})}});
  EXPECT_THAT(unpacked("up_proj"), ElementsAre(6, 6, 6, 6));
  start_with(model_opt,
             {{"up_proj", twos({2, 2, 1})}, {"up_proj_weight_scale", floats({2}, {3, 5})}});
  EXPECT_THAT(unpacked("up_proj"), ElementsAre(6, 6, 10, 10));
  start_with(R"("quant_method": "fp8", "weight_scale_semantics": "inverse")",
             {{"m.weight", twos({2, 2})}, {"m.weight_scale_inv", floats({2}, {4, 3})}});
  EXPECT_THAT(unpacked("m.weight"), ElementsAre(0.5, 0.5, 2.F / 3, 2.F / 3));
  start_with(R"("quant_method": "mxfp8")",
             {{"m.weight", twos({1, 64})}, {"m.weight_scale_inv", {"U8", {1, 2}, "\x7F\x81"}}});
  const std::vector<float> values = unpacked("m.weight");
  EXPECT_THAT((std::array{values[31], values[32]}), ElementsAre(2, 8));
}

TEST_F(QuantizerOutput, NoRepackTurnsAScaleToZeroUnlessItsWeightsAre) {
  const std::string name = "model.layers.0.mlp.experts.10.down_proj.weight";
  for (const std::string fixture : {"ct-int4-g32", "ct-w8a8-channel"}) {
    start_from(fixture);
    patch_tensor(source_, name + "_scale", float_tensor(kBF16, {}, std::array{0x1p-30F}).bytes);
    const auto repack = [&] {
      const Checkpoint checkpoint(system_files(), source_);
      const TensorPtr tensor = Weights(checkpoint).find(name)->tensor;
      return read_tile(*tensor, tensor->whole(), tensor->exact_codec());
    };
    EXPECT_THAT(failure_of(ErrorKind::kInput, repack), HasSubstr("would become 0"));
    const bool is_packed = fixture == "ct-int4-g32";
    patch_tensor(source_, is_packed ? name + "_packed" : name,
                 std::string(96, is_packed ? '\x88' : '\0'));
    EXPECT_THAT(repack(), testing::StartsWith(std::string(2, '\0')));
  }
}

}  // namespace
}  // namespace kconv
