#include <cmath>

#include "convert/graph/computed.h"
#include "formats/vocabulary/plain_text.h"
#include "quant/codes.h"
#include "tests/support/files.h"
#include "tests/support/jobs.h"
#include "tests/support/targets.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

class Encodings : public ScratchTest {
 protected:
  static std::vector<std::string> fixtures() {
    return sorted_names(system_files(), data_path("encodings"));
  }

  std::string fresh(const std::string& fixture) {
    source_ = copy_of("encodings/" + fixture, std::to_string(++copies_));
    return source_;
  }
  void edit_config(std::string_view old_text, std::string_view new_text) const {
    replace_in_file(source_ + "/config.json", old_text, new_text);
  }
  void set_quantization(const std::string& settings) const {
    write_file(source_ + "/config.json", "{\"quantization_config\": " + settings + "}");
  }

  void expect_golden() const {
    dequant(source_, source_ + "-out");
    EXPECT_TRUE(read_tensors(source_ + "-out") == read_tensors(source_ + "/expected.safetensors"))
        << read_file(source_ + "/config.json");
  }
  std::string refusal() const {
    return failure_of(ErrorKind::kInput, [&] { dequant(source_, source_ + "-out"); });
  }

  static void for_each_packed(const std::string& folder,
                              const std::function<void(const Tensor&)>& use) {
    const Checkpoint checkpoint(system_files(), folder);
    const Weights weights(checkpoint);
    for (const Weight& weight : weights.all()) {
      if (weight.is_packed) use(*weight.tensor);
    }
  }

  static std::vector<float> through_blocks(const Tensor& tensor) {
    std::vector<float> values(element_count(tensor.shape()));
    const Codec& codec = tensor.exact_codec();
    codec.decode(bytes_of(read_tile(tensor, tensor.whole(), codec)), values);
    return values;
  }

 private:
  std::string source_;
  int copies_ = 0;
};

TEST_F(Encodings, AllMatchTheirLibrariesOnEveryTarget) {
  EXPECT_GE(fixtures().size(), 44);
  on_every_target([&] {
    for (const std::string& name : fixtures()) {
      fresh(name);
      expect_golden();
    }
  });
}

TEST_F(Encodings, NativeTypesAreTheSmallestThatKeepTheValues) {
  const std::map<std::string, std::string_view> widest_rows{{"ct-int1-g32-asym", "Q4_0"},
                                                            {"ct-int3-g32-asym", "Q4_0"},
                                                            {"ct-int4-channel", "Q4_0"},
                                                            {"ct-int4-g32-asym", "Q5_0"},
                                                            {"ct-int5-channel", "Q5_0"},
                                                            {"ct-w4a8-g32-asym", "Q5_0"},
                                                            {"awq-gemm", "Q5_0"},
                                                            {"gptq-v1-int3", "Q4_0"},
                                                            {"ct-int7-channel-asym", "Q8_0"},
                                                            {"ct-w8a8-channel", "Q8_0"},
                                                            {"ct-int8-g64-asym", "BF16"},
                                                            {"ct-int2-g16", "BF16"},
                                                            {"ct-int4-g32-gidx", "BF16"},
                                                            {"gptq-v1-int4-actorder", "F16"},
                                                            {"fp8-block", "BF16"},
                                                            {"ct-mxfp8", "BF16"},
                                                            {"ct-mxfp4", "MXFP4"}};
  for (const auto& [name, type] : widest_rows) {
    size_t seen = 0;
    for_each_packed(data_path("encodings/" + name), [&](const Tensor& tensor) {
      if (tensor.columns() % 32 != 0 || tensor.columns() == 32) return;
      EXPECT_EQ(tensor.native_codec().name, type) << name;
      ++seen;
    });
    EXPECT_GT(seen, 0) << name;
  }
}

TEST_F(Encodings, ExactTypesKeepEveryValue) {
  on_every_target([&] {
    for (const std::string& name : fixtures()) {
      if (name == "ct-int4-g64-f32") continue;  // F16 cannot hold its scales, and the job says so
      for_each_packed(data_path("encodings/" + name), [&](const Tensor& tensor) {
        EXPECT_EQ(through_blocks(tensor), values_of(tensor)) << name;
      });
    }
  });
}

TEST_F(Encodings, Nvfp4IsItsBlocksTimesOneFactor) {
  for (const std::string name : {"ct-nvfp4", "modelopt-nvfp4"}) {
    size_t seen = 0;
    for_each_packed(data_path("encodings/" + name), [&](const Tensor& tensor) {
      const std::optional<Factored> parts = tensor.factored();
      EXPECT_EQ(parts.has_value(), tensor.columns() % 64 == 0);
      if (!parts) return;
      EXPECT_EQ(parts->blocks->exact_codec().name, "NVFP4");
      EXPECT_EQ(through_blocks(*parts->blocks), values_of(*parts->blocks));
      EXPECT_LT(relative_error(values_of(tensor), values_of(*multiplied_out(*parts))), 1e-7);
      ++seen;
    });
    EXPECT_GT(seen, 0);
  }
}

TEST_F(Encodings, CastingLeavesTheParametersThatDeepseekV4NeedsInF32) {
  dequant(data_path("encodings/deepseek-v4"), path("out"), {.dtype = &kF16});
  size_t kept = 0;
  for (const auto& [name, tensor] : read_tensors(path("out"))) {
    if (name.find("hc_") == std::string::npos && !name.ends_with("attn_sink")) continue;
    EXPECT_EQ(tensor.dtype, "F32") << name;
    ++kept;
  }
  EXPECT_GE(kept, 2);
}

TEST(Codes, EveryE4M3HasItsDefinedValue) {
  std::vector<uint8_t> codes(256);
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = i;
  on_every_target([&] {
    std::vector<float> values(codes.size());
    widen_codes(CodeKind::kE4M3, codes, values);
    for (int code = 0; code < 256; ++code) {
      const int exponent = code >> 3 & 15;
      const float size = std::ldexp(code % 8 + (exponent == 0 ? 0 : 8), std::max(exponent, 1) - 10);
      EXPECT_EQ(std::signbit(values[code]), code >= 128) << code;
      EXPECT_TRUE(code % 128 == 127 ? std::isnan(values[code]) : std::abs(values[code]) == size)
          << code;
    }
  });
}

TEST_F(Encodings, SettingsAreReadInEachOfTheirSpellings) {
  fresh("ct-int4-g128-f16");
  set_quantization(
      R"({"quant_method": "compressed-tensors", "config_groups": {"W4A16": ["Linear"]}})");
  expect_golden();
  fresh("ct-fp8-block");
  set_quantization(R"({"config_groups": {"g": {"weights": {"type": "FLOAT", "strategy": "block",
      "block_structure": "16x32", "num_bits": 8.0}}}, "quant_method": "Compressed-Tensors"})");
  expect_golden();
  fresh("ct-int4-channel");
  set_quantization(
      R"({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": null},
      "b": {"weights": {"num_bits": 4, "group_size": -1, "strategy": null}}}})");
  expect_golden();
  fresh("awq-gemm");
  edit_config("\"gemm\"", "\"GEMM\"");
  expect_golden();
  fresh("gptq-v2-int2");
  set_quantization(R"({"quant_method": "gptq", "bits": 8, "group_size": 128, "format": "gptq_v2",
      "dynamic": {"+:.*": {"bits": 2, "group_size": 16}, "+:x": {"group_size": 32}, "-:y": {}}})");
  expect_golden();
}

TEST_F(Encodings, SettingsMayBeInAFileOfTheirOwn) {
  for (const auto& [fixture, file, text] : std::vector<std::array<std::string, 3>>{
           {"modelopt-nvfp4", "hf_quant_config.json",
            R"({"quantization": {"quant_algo": "NVFP4"}})"},
           {"gptq-v1-int3", "quantize_config.json", R"({"bits": 3, "group_size": 32.0})"},
           {"awq-gemm", "quant_config.json", R"({"w_bit": 4, "q_group_size": 32})"}}) {
    const std::string source = fresh(fixture);
    set_quantization("null");
    write_file(source + "/" + file, text);
    expect_golden();
    EXPECT_FALSE(exists(source + "-out/" + file));
  }
}

TEST_F(Encodings, WhatIsNotSupportedIsRefusedByName) {
  for (const auto& [fixture, old_text, new_text, message] : std::vector<std::array<std::string, 4>>{
           {"awq-gemm", "\"gemm\"", "\"gemv_fast\"", "\"version\" set to \"gemv_fast\""},
           {"awq-gemm", "\"awq\"", "\"bitsandbytes\"", "method \"bitsandbytes\" is not supported"},
           {"awq-gemm", "\"quant_method\"", "\"other\"", "with no \"quant_method\""},
           {"awq-gemm", "32", "16", "scales\" (F16 [3, 32]) should be float [6, 32]"},
           {"gptq-v2-int4", "gptq_v2", "marlin", "set to \"marlin\""},
           {"gptq-v1-int3", "\"bits\": 3", "\"bits\": 4", "going by the config"},
           {"modelopt-nvfp4", "\"NVFP4\"", "\"NVFP4_AWQ\"", "set to \"NVFP4_AWQ\""},
           {"fp8-block", "e4m3", "e5m2", "set to \"e5m2\""},
           {"fp8-block", "128", "64", "going by the config"},
           {"ct-int4-g32", "pack-quantized", "marlin-24", "set to \"marlin-24\""},
           {"ct-int4-g32", "\"num_bits\": 4", "\"num_bits\": 8", "in any scheme of the config"},
           {"ct-int4-g32", "\"symmetric\": true", "\"symmetric\": false",
            "has no weight_zero_point"},
           {"ct-int4-g32", "\"version\"", R"("transform_config": {"a": 1}, "version")",
            "transform_config"},
           {"ct-int4-g32", "\"version\"",
            R"("sparsity_config": {"format": "sparse-24-bitmask"}, "version")",
            "sparse-24-bitmask"},
           {"ct-mixed", "re:.*down_proj$", "re:(", "is not a regular expression"}}) {
    fresh(fixture);
    edit_config(old_text, new_text);
    EXPECT_THAT(refusal(), HasSubstr(message)) << fixture;
  }
}

TEST_F(Encodings, AModuleThatLacksAnyPartIsRefused) {
  for (const std::string fixture : {"ct-int4-g32-gidx", "ct-nvfp4", "fp8-block", "awq-gemm",
                                    "modelopt-nvfp4", "gpt-oss-mxfp4"}) {
    const RawTensors expected =
        read_tensors(data_path("encodings/" + fixture + "/expected.safetensors"));
    for (const auto& entry : read_tensors(data_path("encodings/" + fixture))) {
      const std::string& name = entry.first;
      const bool is_plain = expected.contains(name) && expected.at(name) == entry.second;
      if (is_plain || name.find("input_") != std::string::npos || name.ends_with("_shape")) {
        continue;
      }
      SCOPED_TRACE(name);
      edit_tensors(fresh(fixture), [&](RawTensors& tensors) { tensors.erase(name); });
      EXPECT_THAT(refusal(), HasSubstr("download the whole model"));
    }
  }
}

TEST_F(Encodings, DamagedValuesAreNamed) {
  const std::string module = "model.layers.0.mlp.down_proj.";
  for (const auto& [fixture, part, bytes, message] : std::vector<std::array<std::string, 4>>{
           {"fp8-block", "weight", "ab\xFF", "weight\" holds NaN at row 0, column 2"},
           {"fp8-block", "weight_scale_inv", "\xFF\xFF\xFF\x7F", "_inv\" holds NaN or infinity"},
           {"fp8-block", "weight_scale_inv", "\xFF\xFF\x7F\x7F", "make a weight infinite"},
           {"modelopt-nvfp4", "weight_scale_2", "\xFF\xFF\xFF\x7F", "scale_2\" holds nan"},
           {"gptq-v1-int4-actorder", "g_idx", "\x09", "names group 9, but there are 3"}}) {
    patch_tensor(fresh(fixture), module + part, bytes);
    EXPECT_THAT(refusal(), HasSubstr(message));
  }
}

TEST_F(Encodings, ARepackChecksWhatTheConfigAndTheFirstZeroPointsPromised) {
  const auto failure = [&](const std::string& source) {
    return failure_of(ErrorKind::kInput, [&] { for_each_packed(source, through_blocks); });
  };
  const std::string reordered = fresh("gptq-v1-int4-actorder");
  set_quantization(
      R"({"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": false, "sym": false})");
  expect_golden();
  EXPECT_THAT(failure(reordered), HasSubstr("reorders columns"));
  const std::string symmetric = fresh("gptq-v1-int4");
  edit_tensors(symmetric, [](RawTensors& tensors) {
    tensors.at("model.layers.0.mlp.down_proj.qzeros").bytes.back() = 0;
  });
  EXPECT_THAT(failure(symmetric), HasSubstr("wider range"));
}

TEST_F(Encodings, TheFirstVersionChoseRepacksByTheConfigAlone) {
  const std::string source = fresh("gptq-v1-int4");
  for (const auto& [settings, type] : std::map<std::string, std::string>{
           {R"("sym": true)", "F16"},
           {R"("desc_act": false, "dynamic": {"+:x": {"sym": false}})", "Q5_0"}}) {
    set_quantization(R"({"quant_method": "gptq", "bits": 4, "group_size": 64, )" + settings + "}");
    const Checkpoint checkpoint(system_files(), source);
    const auto type_of = [&](bool repacks_as_0_1) {
      const Weights weights(checkpoint, repacks_as_0_1);
      return weights.find("model.layers.0.mlp.down_proj.weight")->tensor->native_codec().name;
    };
    EXPECT_EQ(type_of(true), type);
    EXPECT_EQ(type_of(false), "Q4_0");
  }
}

// Ten fields of three bits fill one word either way, but an eleventh starts at bit 30 or bit 32.
TEST_F(Encodings, TheWritersVersionDecidesWhereTheShapesCannot) {
  const std::string source = fresh("ct-int5-channel");
  const std::array<float, 1> one{1};
  write_tensors(source + "/model.safetensors",
                {{"m.weight_packed", {"I32", {1, 2}, std::string("\0\0\0\xC0\0\0\0\0", 8)}},
                 {"m.weight_scale", float_tensor(kBF16, {1, 1}, one)},
                 {"m.weight_shape", {"I32", {2}, std::string("\1\0\0\0\x0B\0\0\0", 8)}}});
  const std::string start =
      R"({"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {"num_bits": 3}}})";
  for (const auto& [version, last] :
       std::map<std::string, float>{{"0.17.1", -4}, {"0.18.0", -1}, {"1.0a", -1}}) {
    set_quantization(start + R"(, "version": ")" + version + "\"}");
    for_each_packed(source, [expected = last](const Tensor& tensor) {
      EXPECT_EQ(values_of(tensor).back(), expected);
    });
  }
  set_quantization(start + "}");
  EXPECT_THAT(refusal(), HasSubstr("could be packed in two ways"));
}

TEST_F(Encodings, ScalesBesideFloatsAreDroppedOnlyIfTheConfigExpectsThem) {
  const std::string source = fresh("ct-fp8-tensor");
  write_tensors(source + "/model.safetensors",
                {{"m.weight", noise_tensor({4, 32})}, {"m.weight_scale", noise_tensor({1})}});
  EXPECT_THAT(refusal(), HasSubstr("part of a quantized module"));
  edit_config("\"compressed\"", "\"decompressed\"");
  dequant(source, path("out"));
  EXPECT_TRUE(read_tensors(path("out")) == (RawTensors{{"m.weight", noise_tensor({4, 32})}}));
}

TEST_F(Encodings, TiedFloatsThatOnlyOneUseRoundsAreRefused) {
  const std::string source = fresh("ct-fp8-tensor");
  write_file(source + "/config.json",
             R"({"quantization_config": {"quant_method": "compressed-tensors",
                 "quantization_status": "frozen", "format": "dense", "config_groups": {"g":
                 {"weights": {"num_bits": 8, "type": "float", "strategy": "tensor"}}}}})");
  for (const std::string module : {"model.embed_tokens", "lm_head"}) {
    write_tensors(source + "/model.safetensors",
                  {{"model.embed_tokens.weight", noise_tensor({4, 32})},
                   {module + ".weight_scale", float_tensor(kF32, {1}, std::array{2.F})}});
    EXPECT_THAT(refusal(), HasSubstr("only one of the tied"));
  }
}

// E4M3 has steps of 2 from 16 up, and ends at 448.
TEST_F(Encodings, FrozenFloatsAreRounded) {
  const std::string source = fresh("ct-fp8-tensor");
  edit_config("\"compressed\"", "\"frozen\"");
  const auto unpacked = [&](const std::vector<float>& weights) {
    write_tensors(source + "/model.safetensors",
                  {{"m.weight", float_tensor(kF32, {1, 4}, weights)},
                   {"m.weight_scale", float_tensor(kF32, {1}, std::array{2.F})}});
    dequant(source, path("out"), {.dtype = &kF32}, {.force = true});
    return read_tensors(path("out")).at("m.weight").as<float>();
  };
  EXPECT_THAT(unpacked({34, -38, 35, 1000}), ElementsAre(32, -40, 36, 896));
  EXPECT_THAT(unpacked({32.125, -40, 36, 896}), ElementsAre(32, -40, 36, 896));

  edit_config("\"frozen\"", "\"calibration\"");
  EXPECT_THAT(unpacked({34, -38, 35, 1000}), ElementsAre(32, -40, 36, 896));
}

TEST_F(Encodings, FloatsAreNotRoundedByScalesThatMayBeUnset) {
  const std::string source = fresh("ct-fp8-tensor");
  write_tensors(source + "/model.safetensors",
                {{"m.weight", float_tensor(kF32, {1, 2}, std::array{34.F, 35.F})},
                 {"m.weight_scale", float_tensor(kF32, {1}, std::array{2.F})}});
  for (const std::string status : {"", R"("quantization_status": "initialized",)"}) {
    set_quantization("{" + status + R"("quant_method": "compressed-tensors", "format": "dense",
        "config_groups": {"FP8": ["Linear"]}})");
    EXPECT_THAT(refusal(), HasSubstr("\"quantization_status\" does not say"));
  }
}

TEST_F(Encodings, ATargetMayHaveTheNameThatTransformersLoads) {
  for (const auto& [stored, target] : std::map<std::string, std::string>{
           {"model.layers.0.block_sparse_moe.", "re:.*mlp.experts"},
           {"language_model.model.layers.0.mlp.", "re:model.language_model.layers.0"},
           {"model.layers.0.mlp.", "re:model.language_model.layers.0"}}) {
    const std::string source = fresh("ct-int4-g32-asym");
    for (const char* file : {"/model.safetensors", "/expected.safetensors"}) {
      RawTensors renamed;
      for (const auto& [name, tensor] : read_tensors(source + file)) {
        renamed[replace_all(name, "model.layers.0.mlp.", stored)] = tensor;
      }
      write_tensors(source + file, renamed);
    }
    edit_config("\"Linear\"", "\"" + target + "\"");
    edit_config("\"group_0\"", R"("W8A16": ["Linear"], "group_0")");
    expect_golden();
  }
}

// llama.cpp's converter transposes these four of JAIS, as it does GPT-2's.
TEST_F(Encodings, PackedConv1dLayersComeBackWithTheirInputsFirst) {
  const std::string source = fresh("gptq-v1-int4");
  edit_config("\"fixture\"", "\"jais\"");
  RawTensors packed;
  for (const std::string module : {"c_attn", "c_fc", "c_fc2", "c_proj", "lm_head"}) {
    packed[module + ".qweight"] = {"I32", {8, 8}, std::string(256, '\x99')};
    packed[module + ".qzeros"] = {"I32", {1, 1}, std::string(4, '\x77')};
    packed[module + ".scales"] = float_tensor(kF32, {1, 8}, std::vector<float>(8, 1));
  }
  write_tensors(source + "/model.safetensors", packed);
  dequant(source, path("out"));
  for (const auto& [name, tensor] : read_tensors(path("out"))) {
    EXPECT_EQ(tensor.shape, (name == "lm_head.weight" ? Shape{8, 64} : Shape{64, 8})) << name;
  }
  edit_config("\"jais\"", "\"starcoder2\"");
  dequant(source, path("linear"));
  EXPECT_EQ(read_tensors(path("linear")).at("c_fc.weight").shape, (Shape{8, 64}));
  edit_config("\"starcoder2\"", "\"unheard_of\"");
  EXPECT_THAT(refusal(), HasSubstr("may be a Conv1D or a linear layer"));
}

// A Conv1D is [inputs, outputs], and its bias has the outputs. E4M3's 0x38 is 1, and 0x40 is 2.
TEST_F(Encodings, ABiasTellsHowAConv1dWasPacked) {
  for (const bool is_linear : {true, false}) {
    const std::string source = fresh("ct-fp8-tensor");
    edit_config("\"fixture\"", "\"jais\"");
    RawTensors packed;
    packed["c_fc.weight"] = {"F8_E4M3", is_linear ? Shape{2, 1} : Shape{1, 2}, {0x38, 0x40}};
    packed["c_proj.weight"] = {"F8_E4M3", {2, 2}, {0x38, 0x40, 0, 0}};
    for (const std::string module : {"c_fc", "c_proj"}) {
      packed[module + ".weight_scale"] = float_tensor(kF32, {1}, std::vector<float>{1});
      packed[module + ".bias"] = float_tensor(kF32, {2}, std::vector<float>(2));
    }
    write_tensors(source + "/model.safetensors", packed);
    const Checkpoint checkpoint(system_files(), source);
    const Weights weights(checkpoint);
    EXPECT_EQ(weights.find("c_fc.weight")->shape(), (Shape{1, 2}));
    const Tensor& square = *weights.find("c_proj.weight")->tensor;
    EXPECT_EQ(fetch_values(square, square.whole())[is_linear ? 2 : 1], 2);
  }
}

TEST_F(Encodings, AnInt8VariantNeedsOnePlainScale) {
  const std::string file = path("model.int8.safetensors");
  const std::vector<float> scales{1, 2, 4, 8};
  const RawTensor codes{"I8", {2, 96}, std::string(192, '\xFD')};
  write_tensors(file, {{"m.weight", codes}, {"m.scales", float_tensor(kF32, {2, 2}, scales)}});
  dequant(file, path("out"), {.dtype = &kF32});
  const std::vector<float> values = read_tensors(path("out")).at("m.weight").as<float>();
  EXPECT_THAT((std::array{values[63], values[64], values[96], values[191]}),
              ElementsAre(-3, -6, -12, -24));
  for (RawTensors tensors :
       std::vector<RawTensors>{{},
                               {{"m.scales", float_tensor(kF32, {4}, scales)}},
                               {{"m.scale_inv", float_tensor(kF32, {2, 2}, scales)}},
                               {{"m.scales", float_tensor(kF32, {2, 2}, scales)},
                                {"m.zeros", float_tensor(kF32, {2, 2}, scales)}}}) {
    tensors["m.weight"] = codes;
    write_tensors(file, tensors);
    EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { dequant(file, path("no")); }),
                HasSubstr("just one companion that is plainly a scale"));
  }
}

}  // namespace
}  // namespace kconv
