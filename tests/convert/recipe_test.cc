// tests/peers/test_mixes.py compares every mix with llama-quantize. These need no peer.
#include <numeric>

#include "convert/graph/leaves.h"
#include "convert/recipes/pruning.h"
#include "tests/support/files.h"
#include "tests/support/ggufs.h"

namespace kconv {
namespace {

class Recipes : public testing::Test {
 protected:
  Recipes() {
    model_.metadata.set_string("general.architecture", "llama");
    model_.set_count("block_count", 16);
    model_.set_count("attention.head_count", 8);
    add("token_embd.weight", {8, 256});
    add("output.weight", {8, 256});
    // Out of order, as a file may have them.
    for (int layer = 15; layer >= 0; --layer) {
      add(fmt::format("blk.{}.attn_norm.weight", layer), {256}, kF32);
      for (const char* module : {"attn_v", "ffn_up", "ffn_down"}) {
        add(fmt::format("blk.{}.{}.weight", layer, module), {8, 256});
      }
    }
  }

  void add(const std::string& name, Shape shape, const Codec& codec = kF16) {
    model_.tensors.push_back({name, stored_tensor("", codec, std::move(shape), {})});
  }

  void choose(const std::string& mix, const std::vector<std::string>& rules = {},
              TypeOptions options = {}) {
    options.mix = &mix_named(mix);
    for (const std::string& rule : rules) options.rules.emplace_back(rule, "here");
    recipe_ = choose_types(model_, options, {16, true, is_calibrated_, false});
  }

  std::string type_of(const std::string& name) const {
    const auto named = std::ranges::find(model_.tensors, name, &NamedTensor::name);
    return std::string(recipe_.choices.at(named - model_.tensors.begin()).type->name);
  }

  std::vector<int> layers_with(const std::string& module, const std::string& type) const {
    std::vector<int> layers;
    for (int layer = 0; layer < 16; ++layer) {
      if (type_of(fmt::format("blk.{}.{}.weight", layer, module)) == type) layers.push_back(layer);
    }
    return layers;
  }

  std::string refusal(const std::string& mix, const std::vector<std::string>& rules) {
    return failure_of(ErrorKind::kUsage, [&] { choose(mix, rules); });
  }

  Model model_;
  bool is_calibrated_ = false;
  Recipe recipe_;
};

TEST_F(Recipes, WidenTheLayersThatTheMixNames) {
  choose("Q4_K_M");
  EXPECT_THAT(layers_with("ffn_down", "Q6_K"), ElementsAre(0, 1, 4, 7, 10, 13, 14, 15));
  EXPECT_EQ(recipe_.file_type, 15);
  choose("q4_k_s");
  EXPECT_THAT(layers_with("attn_v", "Q5_K"), ElementsAre(0, 1, 2, 3));
  choose("22");
  EXPECT_THAT(layers_with("ffn_up", "IQ3_S"), ElementsAre(0, 1, 14, 15));
  choose("Q4_0");
  EXPECT_THAT(layers_with("ffn_down", "Q4_1"), IsEmpty());
  is_calibrated_ = true;
  choose("Q4_0");
  EXPECT_THAT(layers_with("ffn_down", "Q4_1"), ElementsAre(0, 1));
  choose("IQ2_S");
  EXPECT_EQ(type_of("blk.5.ffn_up.weight"), "IQ2_XS");
  EXPECT_EQ(type_of("blk.5.attn_v.weight"), "IQ3_S");
  EXPECT_EQ(type_of("output.weight"), "Q5_K");
  model_.metadata.set_i32s("llama.attention.head_count_kv", std::array{2, 8});
  choose("IQ2_S");
  EXPECT_EQ(type_of("blk.5.attn_v.weight"), "Q4_K");
}

TEST_F(Recipes, RepackWhereThatIsNoLargerThanTheMixsType) {
  add("blk.3.ffn_gate_exps.weight", {2, 8, 256}, kQ4_0);
  add("blk.3.ffn_up_exps.weight", {2, 8, 256}, kMXFP4);
  for (const auto& [mix, types] : std::map<std::string, std::array<std::string, 2>>{
           {"Q8_0", {"Q4_0", "MXFP4"}},
           {"Q4_K_M", {"Q4_0", "MXFP4"}},
           {"IQ4_NL", {"Q4_0", "MXFP4"}},
           {"IQ4_XS", {"IQ4_XS", "MXFP4"}},  // 4.25 bits, as MXFP4 has
           {"Q3_K_S", {"Q3_K", "Q3_K"}},
           {"F16", {"F16", "F16"}}}) {
    choose(mix);
    EXPECT_EQ(type_of("blk.3.ffn_gate_exps.weight"), types[0]) << mix;
    EXPECT_EQ(type_of("blk.3.ffn_up_exps.weight"), types[1]) << mix;
  }
  // A type that the user names for a tensor is that tensor's.
  choose("Q4_K_M", {"gate_exps=Q8_0"});
  EXPECT_EQ(type_of("blk.3.ffn_gate_exps.weight"), "Q8_0");
  choose("Q8_0", {}, {.is_pure = true});
  EXPECT_EQ(type_of("blk.3.ffn_gate_exps.weight"), "Q8_0");
}

TEST_F(Recipes, KeepWhatLlamaQuantizeKeepsInOneArchitecture) {
  const std::array<std::string, 4> names{"blk.0.attn_q_a.weight", "blk.0.hc_attn_fn.weight",
                                         "blk.0.ffn_latent_up.weight", "cont_gate.weight"};
  for (const std::string& name : names) add(name, {8, 256});
  for (const auto& [architecture, types] : std::map<std::string, std::array<std::string, 4>>{
           {"llama", {"Q4_K", "Q4_K", "Q4_K", "Q4_K"}},
           {"glm5-next", {"Q8_0", "F16", "Q4_K", "Q4_K"}},
           {"metis16", {"Q4_K", "F16", "Q4_K", "F16"}},
           {"muse-spark", {"Q4_K", "Q4_K", "Q8_0", "Q4_K"}}}) {
    model_.metadata.set_string("general.architecture", architecture);
    choose("Q4_K_S");
    for (size_t i = 0; i < names.size(); ++i) {
      EXPECT_EQ(type_of(names[i]), types[i]) << architecture;
    }
  }
}

TEST_F(Recipes, FallBackWhereRowsDoNotDivide) {
  add("short.weight", {8, 96});
  add("odd.weight", {8, 100});
  for (const auto& [mix, type] : std::map<std::string, std::string>{{"IQ1_S", "IQ4_NL"},
                                                                    {"IQ4_XS", "IQ4_NL"},
                                                                    {"Q2_K", "Q4_0"},
                                                                    {"Q3_K", "Q4_0"},
                                                                    {"TQ1_0", "Q4_0"},
                                                                    {"Q4_K", "Q5_0"},
                                                                    {"Q5_K", "Q5_1"},
                                                                    {"Q6_K", "Q8_0"}}) {
    choose(mix);
    EXPECT_EQ(type_of("short.weight"), type);
    EXPECT_EQ(type_of("odd.weight"), "F16");
    EXPECT_EQ(recipe_.choices.back().fallback_from->name, mix);
    EXPECT_THAT(recipe_.notes, testing::Contains(HasSubstr(type + " is used for 1 tensor ")));
  }
}

TEST_F(Recipes, LeaveWhatIsNeverQuantized) {
  const std::vector<std::string> names{"blk.0.ffn_gate_inp.weight", "blk.0.attn_q_norm.weight",
                                       "blk.0.ssm_conv1d.weight", "position_embd.weight",
                                       "blk.0.ffn_up_exps.bias"};
  for (const std::string& name : names) add(name, {8, 256}, kBF16);
  add("row.weight", {1, 256});
  add("table.weight", {8, 256}, type_named("I32"));
  for (const char* mix : {"Q4_0", "F32"}) {
    choose(mix);
    for (const std::string& name : names) EXPECT_EQ(type_of(name), "BF16") << name;
    EXPECT_EQ(type_of("row.weight"), "F16");
    EXPECT_EQ(type_of("table.weight"), "I32");
  }
}

TEST_F(Recipes, RankFlagsThenRulesThenTheMix) {
  choose("Q4_K_M", {R"(blk\.1\.FFN_up=q8_0)", "ffn_up|embd=Q5_0", R"(\.1\.ffn_up=f16)", "norm=f32"},
         {.embedding_type = &kQ4_1, .leaves_output = true});
  EXPECT_THAT(layers_with("ffn_up", "Q8_0"), ElementsAre(1));
  EXPECT_EQ(layers_with("ffn_up", "Q5_0").size(), 15);
  EXPECT_EQ(type_of("token_embd.weight"), "Q4_1");
  EXPECT_EQ(type_of("output.weight"), "F16");
  EXPECT_THAT(recipe_.notes, ElementsAre(HasSubstr("ffn_up=f16\" has no effect")));

  for (const char* mix : {"native", "BF16", "Q4_0"}) {
    choose(mix, {"attn_v=Q8_0"}, {.is_pure = true});
    EXPECT_EQ(layers_with("attn_v", "Q8_0").size(), 16) << mix;
  }

  std::erase_if(model_.tensors, [](const auto& named) { return named.name == "output.weight"; });
  choose("Q4_K_M", {}, {.leaves_output = true});
  EXPECT_EQ(type_of("token_embd.weight"), "Q6_K");
  EXPECT_THAT(recipe_.notes, ElementsAre(HasSubstr("--leave-output-tensor has no effect")));
  choose("Q4_K_M", {}, {.output_type = &kQ8_0});
  EXPECT_EQ(type_of("token_embd.weight"), "Q8_0");
}

TEST_F(Recipes, ARuleOutranksTheEmbeddingsFlagForTheTableOfLayers) {
  add("per_layer_token_embd.weight", {8, 256});
  choose("Q4_K_M", {}, {.embedding_type = &kQ8_0});
  EXPECT_EQ(type_of("per_layer_token_embd.weight"), "Q8_0");
  choose("Q4_K_M", {"token_embd=Q4_0"}, {.embedding_type = &kQ8_0});
  EXPECT_EQ(type_of("per_layer_token_embd.weight"), "Q4_0");
  EXPECT_EQ(type_of("token_embd.weight"), "Q8_0");
}

TEST_F(Recipes, RefuseARuleThatCanDoNothing) {
  EXPECT_THAT(refusal("Q4_0", {"ffn_up=q8_0", "ffn_donw=q8_0"}),
              HasSubstr("here: \"ffn_donw=q8_0\" matches no tensor"));
  EXPECT_THAT(refusal("Q4_0", {"attn_norm=q8_0"}), HasSubstr("never quantized, such as blk.0."));
  EXPECT_THAT(refusal("Q4_0", {"ffn_up"}), HasSubstr("is not a rule"));
  EXPECT_THAT(refusal("Q4_0", {"ffn_up=Q4_K_M"}), HasSubstr("is not a tensor type"));
  EXPECT_THAT(refusal("Q4_0", {"ffn_(up=q8_0"}), HasSubstr("is not a regular expression"));
  EXPECT_THAT(
      failure_of(ErrorKind::kUsage, [] { parse_type_rules("# a\na=f16 b=f16\r\nc = f16", "f"); }),
      HasSubstr("f, line 3: \"c\" is not a rule"));
}

TEST_F(Recipes, CopyButNeverMakeATypeThatHasOnlyADecoder) {
  for (const std::string type : {"Q8_1", "NVFP4", "Q1_0", "Q2_0"}) {
    EXPECT_THAT(refusal("Q4_0", {"ffn_up=" + type}), HasSubstr("can copy but not make"));
    EXPECT_THAT(refusal(type, {}), testing::ContainsRegex(type + ".* (cannot|not) make"));
    add(type + ".weight", {8, 256}, type_named(type));
    choose("Q4_0", {type + "=" + type});
    EXPECT_EQ(type_of(type + ".weight"), type);
  }
}

TEST_F(Recipes, PruningRenumbersLayersAndTheirKeys) {
  std::vector<int32_t> widths(16);
  std::iota(widths.begin(), widths.end(), 100);
  model_.metadata.set_i32s("llama.feed_forward_length", widths);
  model_.metadata.set_i32s("tokenizer.ggml.token_type", widths);
  model_.set_count("leading_dense_block_count", 3);
  model_.set_count("nextn_predict_layers", 2);
  const TensorPtr third = model_.find("blk.3.ffn_up.weight");
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { prune_layers(model_, {16}); }),
              HasSubstr("has no layer 16"));
  prune_layers(model_, {1, 2, 4, 5, 6, 7, 8, 9, 10, 11, 12, 15});
  EXPECT_EQ(model_.find("blk.1.ffn_up.weight"), third);
  EXPECT_EQ(model_.tensors.size(), 2 + 4 * 4);
  EXPECT_EQ(model_.dropped.at(0).count, 12 * 4);
  EXPECT_EQ(model_.metadata.count("llama.block_count"), 4);
  EXPECT_EQ(model_.metadata.count("llama.leading_dense_block_count"), 1);
  EXPECT_EQ(model_.metadata.count("llama.nextn_predict_layers"), 1);
  EXPECT_THAT(model_.metadata.i32s("llama.feed_forward_length"), ElementsAre(100, 103, 113, 114));
  EXPECT_EQ(model_.metadata.i32s("tokenizer.ggml.token_type"), widths);
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { prune_layers(model_, {0, 1, 2, 3}); }),
              HasSubstr("would leave no layer"));
}

}  // namespace
}  // namespace kconv
