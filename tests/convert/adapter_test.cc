#include <array>
#include <bit>

#include "convert/graph/folded.h"
#include "convert/graph/leaves.h"
#include "tests/support/downloads.h"
#include "tests/support/files.h"
#include "tests/support/jobs.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

using testing::Contains;

RawTensor f32_tensor(Shape shape, const std::vector<float>& values) {
  return float_tensor(kF32, std::move(shape), values);
}

TensorPtr f32_literal(const Shape& shape, const std::vector<float>& values) {
  return literal_tensor(kF32, shape, f32_tensor(shape, values).bytes);
}

// The product of B and A is [[3, 4], [6, 8]].
class Adapters : public ScratchTest {
 protected:
  void save(const std::string& settings = "") const {
    remove_path(path("out"));
    write_file(path("source/config.json"), "{}");
    write_file(path("source/adapter_config.json"),
               R"({"peft_type": "LORA", "r": 1, "lora_alpha": 2)" + settings + "}");
    write_tensors(path("source/model.safetensors"), base_);
    write_tensors(path("source/adapter_model.safetensors"), adapter_);
  }
  std::vector<float> merged(const std::string& name = "h.0.up.weight") const {
    dequant(path("source"), path("out"), {.dtype = &kF32}, {.force = true});
    return read_tensors(path("out")).at(name).as<float>();
  }
  std::string refusal() const {
    return failure_of(ErrorKind::kInput, [&] { dequant(path("source"), path("refused")); });
  }

  RawTensors base_{{"h.0.up.weight", float_tensor(kBF16, {2, 2}, std::array{1.F, 0.F, 0.F, 1.F})}};
  RawTensors adapter_{{"base_model.model.h.0.up.lora_A.weight", f32_tensor({1, 2}, {3, 4})},
                      {"base_model.model.h.0.up.lora_B.weight", f32_tensor({2, 1}, {1, 2})}};
};

TEST_F(Adapters, TheMergeHasTheTypeOfItsBaseAndNoTraceOfTheAdapter) {
  save();
  dequant(path("source"), path("out"));
  const RawTensor expected = float_tensor(kBF16, {2, 2}, std::array{7.F, 8.F, 12.F, 17.F});
  EXPECT_TRUE(read_tensors(path("out")) == (RawTensors{{"h.0.up.weight", expected}}));
  EXPECT_THAT(list_tree(path("out")), Not(Contains(HasSubstr("adapter"))));
}

TEST_F(Adapters, ARepositorysWeightsAreNotTakenForAnotherBase) {
  save(R"(, "base_model_name_or_path": "me/base")");
  const auto unpack = [&](const std::string& repository) {
    dequant(add_to_cache(path("source"), path("hub"), repository, kCommit), path(repository));
  };
  unpack("me--base");
  EXPECT_EQ(read_tensors(path("me--base")).size(), 1);
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { unpack("me--tuned"); }),
              HasSubstr("may have it merged already"));
}

TEST_F(Adapters, AConfigForEachVersionIsRefused) {
  save();
  write_file(path("source/config.json"), R"({"configuration_files": ["config.5.0.0.json"]})");
  EXPECT_THAT(refusal(), HasSubstr("configuration_files"));
}

TEST_F(Adapters, AnotherAdapterOrAlphaMakesAnotherResult) {
  save();
  EXPECT_THAT(merged(), ElementsAre(7, 8, 12, 17));
  replace_in_file(path("source/adapter_config.json"), "2", "1");
  EXPECT_THAT(merged(), ElementsAre(4, 4, 6, 9));
  adapter_.begin()->second = f32_tensor({1, 2}, {1, 1});
  write_tensors(path("source/adapter_model.safetensors"), adapter_);
  EXPECT_THAT(merged(), ElementsAre(2, 1, 2, 3));
}

TEST_F(Adapters, ABaseMayLackThePrefixOfItsModel) {
  base_ = {{"0.up.weight", base_.begin()->second}};
  save();
  EXPECT_THAT(merged("0.up.weight"), ElementsAre(7, 8, 12, 17));
}

TEST_F(Adapters, APackedBaseIsUnpackedFirst) {
  base_ = {{"h.0.up.weight", {"F8_E4M3", {2, 2}, std::string("\x38\0\0\x38", 4)}},
           {"h.0.up.weight_scale", f32_tensor({1}, {10})}};
  save();
  write_file(path("source/config.json"), R"({"quantization_config": {"quant_method": "fp8"}})");
  EXPECT_THAT(merged(), ElementsAre(16, 8, 12, 26));
}

TEST_F(Adapters, AHeadThatStandsForTheEmbeddingStaysTied) {
  base_["lm_head.weight"] = f32_tensor({2, 2}, {1, 2, 3, 4});
  save();
  write_file(path("source/config.json"), R"({"tie_word_embeddings": true})");
  EXPECT_THAT(merged(), ElementsAre(7, 8, 12, 17));
  EXPECT_THAT(read_file(path("out/config.json")), HasSubstr("true"));
}

TEST_F(Adapters, EitherOfATiedPairThatIsStoredAsTheHeadChangesAlone) {
  base_ = {{"lm_head.weight", base_.begin()->second}, {"model.norm.weight", noise_tensor({2})}};
  const auto save_tied = [&](const std::string& a, const std::string& b) {
    adapter_ = {{a, f32_tensor({1, 2}, {1, 2})}, {b, f32_tensor({2, 1}, {1, 2})}};
    save();
    write_file(path("source/config.json"),
               R"({"model_type": "llama", "tie_word_embeddings": true})");
  };
  save_tied("model.embed_tokens.lora_embedding_A", "model.embed_tokens.lora_embedding_B");
  EXPECT_THAT(merged("model.embed_tokens.weight"), ElementsAre(3, 4, 4, 9));
  EXPECT_THAT(merged("lm_head.weight"), ElementsAre(1, 0, 0, 1));
  save_tied("lm_head.lora_A.weight", "lm_head.lora_B.weight");
  EXPECT_THAT(merged("model.embed_tokens.weight"), ElementsAre(1, 0, 0, 1));
  EXPECT_THAT(merged("lm_head.weight"), ElementsAre(3, 4, 4, 9));
  EXPECT_THAT(read_file(path("out/config.json")), HasSubstr("false"));
}

TEST_F(Adapters, ATiedEmbeddingOfAnUnknownNameIsNotChanged) {
  save();
  write_file(path("source/config.json"), R"({"vocab_size": 2, "tie_word_embeddings": true})");
  EXPECT_THAT(refusal(), HasSubstr("both the embedding and the head"));
}

TEST_F(Adapters, FindsModulesThatTransformersRenames) {
  base_ = {{"language_model.model.up.weight", base_.begin()->second},
           {"language_model.lm_head.weight", f32_tensor({1, 2}, {1, 2})}};
  adapter_ = {{"model.language_model.up.lora_A.weight", f32_tensor({1, 2}, {3, 4})},
              {"model.language_model.up.lora_B.weight", f32_tensor({2, 1}, {1, 2})},
              {"lm_head.weight", f32_tensor({1, 2}, {5, 6})}};
  save(R"(, "modules_to_save": ["lm_head"])");
  EXPECT_THAT(merged("language_model.model.up.weight"), ElementsAre(7, 8, 12, 17));
  EXPECT_THAT(merged("language_model.lm_head.weight"), ElementsAre(5, 6));
}

// Two experts of 1 by 2, at rank 2. B's columns are those of experts 0, 1, 0 and 1.
TEST_F(Adapters, EachExpertHasItsPartOfAStack) {
  const std::string settings = R"(, "r": 2, "target_parameters": ["experts.down_proj"])";
  const RawTensor a = f32_tensor({4, 2}, {1, 2, 3, 4, 5, 6, 7, 8});
  const RawTensor b = f32_tensor({1, 4}, {1, 10, 100, 1000});
  adapter_ = {{"h.mlp.experts.lora_A.weight", a}, {"h.mlp.experts.lora_B.weight", b}};
  base_ = {{"h.block_sparse_moe.experts.0.w2.weight", f32_tensor({1, 2}, {0, 0})},
           {"h.block_sparse_moe.experts.1.w2.weight", f32_tensor({1, 2}, {1, 2})}};
  save(settings);
  EXPECT_THAT(merged("h.block_sparse_moe.experts.1.w2.weight"), ElementsAre(7051, 8062));
  for (const Shape& shape : {Shape{2, 1, 2}, Shape{2, 2, 1}}) {
    base_ = {{"h.mlp.experts.down_proj", f32_tensor(shape, {0, 0, 1, 2})}};
    save(settings);
    EXPECT_THAT(merged("h.mlp.experts.down_proj"), ElementsAre(301, 402, 7051, 8062));
  }
  base_ = {{"h.mlp.experts.down_proj", noise_tensor({2, 2, 2})}};
  save(settings);
  EXPECT_THAT(refusal(), HasSubstr("target_parameters"));
}

TEST_F(Adapters, TheHeadOfABaseClassKeepsTheEmbeddingAsItWas) {
  base_ = {{"embed_tokens.weight", base_.begin()->second}};
  adapter_ = {{"base_model.model.model.embed_tokens.lora_embedding_A", f32_tensor({1, 2}, {1, 2})},
              {"base_model.model.model.embed_tokens.lora_embedding_B", f32_tensor({2, 1}, {3, 4})}};
  save(R"(, "task_type": "CAUSAL_LM")");
  write_file(path("source/config.json"),
             R"({"architectures": ["LlamaModel"], "model_type": "llama"})");
  EXPECT_THAT(merged("embed_tokens.weight"), ElementsAre(7, 8, 12, 17));
  EXPECT_THAT(merged("lm_head.weight"), ElementsAre(1, 0, 0, 1));
  EXPECT_THAT(read_file(path("out/config.json")), HasSubstr("false"));
}

TEST_F(Adapters, ATrainedHeadMayComeWithBothHalvesOfItsWrapper) {
  base_["lm_head.weight"] = f32_tensor({1, 2}, {1, 2});
  adapter_["base_model.model.lm_head.original_module.weight"] = f32_tensor({1, 2}, {1, 2});
  adapter_["base_model.model.lm_head.modules_to_save.weight"] = f32_tensor({1, 2}, {5, 6});
  adapter_["base_model.model.lm_head.weight"] = f32_tensor({1, 2}, {5, 6});
  save(R"(, "modules_to_save": ["lm_head"])");
  write_file(path("source/config.json"), R"({"tie_word_embeddings": false})");
  EXPECT_THAT(merged("lm_head.weight"), ElementsAre(5, 6));
}

TEST_F(Adapters, SettingsThatAMergeWouldNotHonourAreRefusedByName) {
  for (const auto& [settings, message] : std::vector<std::array<std::string, 2>>{
           {R"("peft_type": "IA3")", "\"IA3\""},
           {R"("init_lora_weights": "pissa")", "\"pissa\""},
           {R"("layer_replication": [[0, 1]])", "layer_replication"},
           {R"("alora_invocation_tokens": [5])", "alora_invocation_tokens"},
           {R"("trainable_token_indices": [5])", "trainable_token_indices"},
           {R"("use_something_new": true)", "use_something_new"},
           {R"("use_dora": true)", "has no lora_magnitude_vector"},
           {R"("r": 2)", "expected floats of [2, 2]"},
           {R"("target_modules": ["p"])", "no target"},
           {R"("exclude_modules": "h.*")", "no target"},
           {R"("layers_to_transform": [1])", "no target"}}) {
    save(", " + settings);
    EXPECT_THAT(refusal(), HasSubstr(message));
  }
}

TEST_F(Adapters, EveryTensorOfAnAdapterHasAPlace) {
  const RawTensors whole = adapter_;
  for (const auto& [name, message] : std::vector<std::array<std::string, 2>>{
           {"score.weight", "replaces no tensor"},
           {"h.1.up.lora_A.weight", "adapts no matrix"},
           {"h.0.up.lora_magnitude_vector", "is not called for"}}) {
    adapter_ = whole;
    adapter_["base_model.model." + name] = f32_tensor({1, 2}, {1, 1});
    save();
    EXPECT_THAT(refusal(), AllOf(HasSubstr(name), HasSubstr(message)));
  }
}

TEST_F(Adapters, HalfAnAdapterIsRefused) {
  save();
  remove_path(path("source/adapter_config.json"));
  EXPECT_THAT(refusal(), HasSubstr("without its adapter_config.json"));
  save();
  move_path(path("source/adapter_model.safetensors"), path("source/adapter_model.bin"));
  EXPECT_THAT(refusal(), HasSubstr("adapter_model.bin: is a pickle"));
  remove_path(path("source/adapter_model.bin"));
  EXPECT_THAT(refusal(), HasSubstr("no LoRA tensors are there"));
  remove_path(path("source/adapter_config.json"));
  base_.insert(adapter_.begin(), adapter_.end());
  write_tensors(path("source/model.safetensors"), base_);
  EXPECT_THAT(refusal(), HasSubstr("without its adapter_config.json"));
  save();
  remove_path(path("source/model.safetensors"));
  EXPECT_THAT(refusal(), HasSubstr("an adapter but not its base"));
}

TEST_F(Adapters, TwoInOneCheckpointAreRefused) {
  for (const std::string name : {"chat", "code"}) {
    base_["h.0.up.lora_A." + name + ".weight"] = f32_tensor({1, 2}, {1, 1});
    base_["h.0.up.lora_B." + name + ".weight"] = f32_tensor({2, 1}, {1, 1});
  }
  save();
  EXPECT_THAT(merged(), ElementsAre(7, 8, 12, 17));
  remove_path(path("source/adapter_model.safetensors"));
  EXPECT_THAT(refusal(), HasSubstr(R"("chat" and "code")"));
}

// At this rank the product is taken in blocks of 32 by 32.
TEST(FoldedMatrices, ALowRankSumIsTheSameInAnyTile) {
  constexpr uint64_t kRows = 35, kColumns = 72, kRank = 600;
  const std::vector<float> base = gaussian(kRows * kColumns, 1);
  const std::vector<float> left = gaussian(kRows * kRank, 2);
  const std::vector<float> right = gaussian(kRank * kColumns, 3);
  const TensorPtr sum =
      plus_low_rank(f32_literal({kRows, kColumns}, base), f32_literal({kRows, kRank}, left),
                    f32_literal({kRank, kColumns}, right), 0.5F);
  const std::vector<float> found = values_of(*sum);
  for (size_t i = 0; i < found.size(); i += 13) {
    double product = 0;
    for (size_t k = 0; k < kRank; ++k) {
      product += double{left[i / kColumns * kRank + k]} * right[k * kColumns + i % kColumns];
    }
    EXPECT_NEAR(found[i], base[i] + product / 2, 1e-6) << i;
  }
  const auto start = found.begin() + 33 * kColumns + 32;
  EXPECT_EQ(fetch_values(*sum, {33, 1, 32, 40}), std::vector(start, start + 40));
}

// Sylvester's matrix has -1 where its row and column share an odd number of bits.
TEST(FoldedMatrices, AnyTileOfAHadamardProductHasSylvestersSigns) {
  std::vector<float> unit_rows(2 * size_t{64});
  unit_rows[7] = unit_rows[64 + 45] = 8;
  const std::vector<float> found =
      fetch_values(*times_hadamard(f32_literal({2, 64}, unit_rows)), {1, 1, 32, 32});
  for (unsigned column = 32; column < 64; ++column) {
    EXPECT_EQ(found[column - 32], std::popcount(column & 45) % 2 == 1 ? -1 : 1);
  }
}

}  // namespace
}  // namespace kconv
