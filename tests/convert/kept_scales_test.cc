// NVFP4's blocks and F8_E4M3's codes, and the scales that a GGUF has beside them.
#include "tests/support/files.h"
#include "tests/support/ggufs.h"
#include "verify/verify.h"

namespace kconv {
namespace {

// A Qwen2 of two layers, whose down projections are NVFP4.
class KeptScales : public ScratchTest {
 protected:
  KeptScales() {
    replace_in_file(source_ + "/config.json", "\"intermediate_size\": 96",
                    R"("intermediate_size": 64, "quantization_config":
                       {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16})");
    edit_tensors(source_, [&](RawTensors& tensors) {
      for (const std::string layer : {"model.layers.0.mlp.", "model.layers.1.mlp."}) {
        tensors[layer + "gate_proj.weight"] = tensors[layer + "up_proj.weight"] =
            noise_tensor({64, 32});
        tensors[layer + "down_proj.weight"] = {"U8", {32, 32}, noise_tensor({512}).bytes};
        tensors[layer + "down_proj.weight_scale"] = {"F8_E4M3", {32, 4}, std::string(128, '\x60')};
        tensors[layer + "down_proj.weight_scale_2"] = scalar(0.001F);
      }
    });
  }

  static RawTensor scalar(float value) { return float_tensor(kF32, {1}, std::array{value}); }
  std::string type_in(const std::string& name) const {
    return gguf_tensors(path(name)).at("blk.0.ffn_down.weight").dtype;
  }
  Verdict verdict(const std::string& name, const std::string& source) const {
    return verify_artifact(system_files(), path(name), {.source = source});
  }

  const std::string source_ = copy_of("checkpoints/yarn-context/Cedar-Cedar-Instruct", "source");
};

TEST_F(KeptScales, FollowALayerThatPruningRenumbers) {
  QuantizeOptions options{.types = {.mix = &mix_named("Q8_0")}, .pruned_layers = {0}};
  options.types.rules.emplace_back("blk.0.ffn_down=Q5_0", "here");
  quantize(source_, path("a.gguf"), options);
  EXPECT_EQ(type_in("a.gguf"), "Q5_0");
  EXPECT_FALSE(gguf_tensors(path("a.gguf")).contains("blk.0.ffn_down.scale"));
}

TEST_F(KeptScales, AFileOfTheFirstReleaseHasNoneAndPasses) {
  quantize(source_, path("new.gguf"));
  EXPECT_EQ(type_in("new.gguf"), "NVFP4");
  quantize(source_, path("old.gguf"), {.types = {.uses_mixes_of_0_1 = true}, .has_labels = false});
  EXPECT_EQ(type_in("old.gguf"), "BF16");
  EXPECT_THAT(verdict("old.gguf", source_).problems, IsEmpty());
}

TEST_F(KeptScales, Fp8HasThemSinceTheFirstRelease) {
  const std::string name = "model.layers.0.mlp.down_proj.weight";
  replace_in_file(source_ + "/config.json", "NVFP4", "MIXED_PRECISION");
  edit_tensors(source_, [&](RawTensors& tensors) {
    tensors[name] = {"F8_E4M3", {32, 64}, std::string(2048, '\x39')};
    tensors[name + "_scale"] = scalar(0.001F);
    tensors.erase(name + "_scale_2");
  });
  quantize(source_, path("new.gguf"), {.types = {.mix = &mix_named("Q8_0")}});
  EXPECT_EQ(type_in("new.gguf"), "F8_E4M3");
  quantize(source_, path("old.gguf"), {.types = {.uses_mixes_of_0_1 = true}, .has_labels = false});
  EXPECT_EQ(type_in("old.gguf"), "BF16");
  patch_tensor(source_, name, "\x7F");
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { quantize(source_, path("nan.gguf")); }),
              HasSubstr("holds NaN"));
}

// llama.cpp's converter writes these for NVIDIA's checkpoints.
TEST_F(KeptScales, ThoseOfActivationsAreComparedWhereTheSourceGivesThem) {
  quantize(source_, path("own.gguf"));
  const GgufMetadata keys = gguf_keys(path("own.gguf"));
  RawTensors tensors = gguf_tensors(path("own.gguf"));
  tensors["blk.0.attn_k.k_scale"] = tensors["blk.0.ffn_down.input_scale"] = scalar(0.5F);
  write_gguf(path("a.gguf"), keys, tensors);
  const Verdict found = verdict("a.gguf", source_);
  EXPECT_THAT(found.problems, IsEmpty());
  EXPECT_THAT(found.warnings, ElementsAre(HasSubstr("2 scales of activations")));

  tensors["blk.0.ffn_down.input_scale"] = scalar(2);
  write_gguf(path("b.gguf"), keys, tensors);
  EXPECT_THAT(verdict("b.gguf", path("a.gguf")).problems,
              ElementsAre(testing::Field(&Problem::tensor, "blk.0.ffn_down.input_scale")));
}

}  // namespace
}  // namespace kconv
