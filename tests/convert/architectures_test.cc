// Keys, notes and refusals. The logits are judged by transformers, in tests/peers/.
#include <set>

#include "convert/models/decoder.h"
#include "tests/support/decoders.h"
#include "tests/support/ggufs.h"
#include "tests/support/stores.h"

namespace kconv {
namespace {

class Architectures : public ScratchTest {
 protected:
  std::string decoder(const std::string& family, const std::string& settings = "") const {
    write_decoder(path("decoder"), family + "ForCausalLM", settings);
    return path("decoder");
  }

  // Its tensors cannot be read, since the files are closed.
  static Model described(const std::string& source) {
    const Checkpoint checkpoint(system_files(), source);
    return build_model(Weights(checkpoint));
  }
  static std::string refusal_of(const std::string& source) {
    return failure_of(ErrorKind::kInput, [&] { described(source); });
  }
  static std::vector<std::string> rules_of(const std::string& source) {
    std::vector<std::string> rules;
    for (const auto& [rule, count] : described(source).dropped) {
      rules.push_back(fmt::format("{} {}", count, rule));
    }
    return rules;
  }

  // The tiny Kimi K2 inside a wrapper, with these prefixes for "model." and for the head.
  std::string wrapped(const std::string& name, const std::string& root, const std::string& head,
                      const std::string& vision) const {
    std::string source = copy_of("kimi-k2", name);
    write_file(source + "/config.json",
               R"({"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k2",
                   "bos_token_id": 512, "eos_token_id": 514, "pad_token_id": 767, "text_config": )" +
                   read_file(source + "/config.json") + "}");
    edit_tensors(source, [&](RawTensors& tensors) {
      RawTensors moved;
      for (const auto& [old, tensor] : tensors) {
        moved[old.starts_with("model.") ? root + old.substr(6) : head + old] = tensor;
      }
      if (!vision.empty()) moved[vision] = noise_tensor({4, 4});
      tensors = moved;
    });
    return source;
  }

  const std::string k2_ = data_path("kimi-k2");
};

TEST_F(Architectures, EachRowHasDefaultsThatParseAndClassesOfItsOwn) {
  std::set<std::string_view> names;
  for (const Architecture* row : all_architectures()) {
    EXPECT_TRUE(Json::parse(row->defaults, "defaults").is_object());
    for (const std::string_view name : row->class_names) EXPECT_TRUE(names.insert(name).second);
  }
}

TEST_F(Architectures, EachFamilyRunsAlikeFromItsGguf) {
  for (const auto& [family, name] : std::map<std::string, std::string>{{"Llama", "llama"},
                                                                       {"Mistral", "llama"},
                                                                       {"Mixtral", "llama"},
                                                                       {"Qwen2", "qwen2"},
                                                                       {"Qwen3", "qwen3"},
                                                                       {"Qwen3Moe", "qwen3moe"}}) {
    quantize(decoder(family), path(family));
    EXPECT_EQ(gguf_keys(path(family)).string("general.architecture"), name);
    EXPECT_TRUE(logits_in_steps(path(family)) == logits_in_steps(path("decoder"))) << family;
  }
}

TEST_F(Architectures, WhatIsLeftOutHasItsDefaultAndNullMayMeanNone) {
  const GgufMetadata mixtral = described(decoder("Mixtral", R"("rms_norm_eps": null)")).metadata;
  EXPECT_EQ(mixtral.real("llama.rope.freq_base"), 1e6F);
  EXPECT_EQ(mixtral.real("llama.attention.layer_norm_rms_epsilon"), 1e-5F);
  EXPECT_FALSE(mixtral.has("llama.attention.sliding_window"));
  EXPECT_EQ(described(decoder("Mistral")).metadata.count("llama.attention.sliding_window"), 4096);
  const Model unlimited = described(decoder("Mistral", R"("sliding_window": null)"));
  EXPECT_FALSE(unlimited.metadata.has("llama.attention.sliding_window"));
  EXPECT_THAT(unlimited.notes, IsEmpty());
}

TEST_F(Architectures, NumbersMayBeSpelledEitherWay) {
  quantize(decoder("Qwen3Moe", R"("rope_theta": 50000.0, "decoder_sparse_step": 1)"), path("a"));
  quantize(decoder("Qwen3Moe", R"("rope_theta": 50000, "decoder_sparse_step": 1.0,
      "hidden_size": 32.0, "num_experts": 3e0, "rope_scaling": null, "mlp_only_layers": [])"),
           path("b"));
  EXPECT_TRUE(read_file(path("a")) == read_file(path("b")));
}

TEST_F(Architectures, AWindowIsNotedOnlyWhereItCanMatter) {
  EXPECT_THAT(described(decoder("Mistral", R"("sliding_window": 9)")).notes,
              ElementsAre(HasSubstr("beyond 9 tokens")));
  for (const char* settings :
       {R"("sliding_window": 9, "max_window_layers": 0)",
        R"("sliding_window": 9, "max_window_layers": 2, "use_sliding_window": true)",
        R"("sliding_window": 32768, "max_window_layers": 0, "use_sliding_window": true)"}) {
    EXPECT_THAT(described(decoder("Qwen2", settings)).notes, IsEmpty()) << settings;
  }
}

TEST_F(Architectures, AWindowEndsLlamaCppsContextButNotKruns) {
  const std::string source = decoder("Mistral", R"("sliding_window": 4)");
  quantize(source, path("out"));
  EXPECT_EQ(gguf_keys(path("out")).count("llama.context_length"), 4);
  EXPECT_TRUE(logits_in_steps(path("out")) == logits_in_steps(source));
}

TEST_F(Architectures, ClassesWithExpertsHaveTheirWindowInEveryLayer) {
  for (const char* family : {"Mixtral", "Qwen3Moe"}) {
    const std::string window = R"("sliding_window": 3, "use_sliding_window": true)";
    const std::vector<float> expected = logits_in_steps(decoder(family, window));
    EXPECT_TRUE(logits_in_steps(decoder(
                    family, window + R"(, "layer_types": ["full_attention", "full_attention"])")) ==
                expected);
  }
}

TEST_F(Architectures, TheModelTypeDecidesWhateverTheClassIsCalled) {
  const std::vector<float> expected = logits_in_steps(decoder("Mistral", R"("sliding_window": 3)"));
  for (const char* settings :
       {R"("architectures": ["LlamaForCausalLM"])", R"("architectures": ["MistralModel"])",
        R"("architectures": null)", R"("auto_map": {"AutoModel": "a/b--copy.MistralModel"})",
        R"("mlp_bias": true)"}) {
    const std::string source = decoder(
        "Mistral", fmt::format(R"("sliding_window": 3, "model_type": "mistral", {})", settings));
    EXPECT_TRUE(logits_in_steps(source) == expected) << settings;
  }
}

TEST_F(Architectures, DeepSeekMayHaveOtherNamesForItsClassAndKeysAndAValueHead) {
  const std::string source = copy_of("kimi-k2");
  replace_in_file(source + "/config.json", "DeepseekV3ForCausalLM\"",
                  "FSDPDeepseekV3ForCausalLM\"");
  replace_in_file(source + "/config.json", "n_routed_experts", "num_local_experts");
  edit_tensors(source, [](RawTensors& t) { t["v_head.summary.weight"] = noise_tensor({1, 256}); });
  EXPECT_TRUE(logits_in_steps(source) == logits_in_steps(k2_));
  extract(source, path("store"));
}

TEST_F(Architectures, ABaseClassWithNoHeadIsRefusedButUnpacked) {
  const std::string source =
      decoder("Qwen2", R"("architectures": ["Qwen2Model"], "model_type": "qwen2")");
  edit_tensors(source, [](RawTensors& t) { t.erase("lm_head.weight"); });
  EXPECT_THAT(refusal_of(source), HasSubstr("was saved from the class \"Qwen2Model\""));
  dequant(source, path("plain"));
}

TEST_F(Architectures, YarnExtendsTheContextAndNeverShortensIt) {
  for (const auto& [longest, expected] : {std::pair(64, 256), {80, 256}, {1000, 1000}}) {
    const Model model = described(decoder("Qwen3", fmt::format(R"("max_position_embeddings": {},
        "rope_scaling": {{"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}})",
                                                               longest)));
    EXPECT_EQ(model.metadata.count("qwen3.context_length"), expected);
  }
}

// Vicuna's 16k models have the first form, and DeepSeek Coder the second.
TEST_F(Architectures, LinearScalingHasTheContextThatTheConfigStates) {
  for (const auto& [keys, expected] : {std::pair(R"("max_sequence_length": 256,)", 256),
                                       {"", 64},
                                       {R"("original_max_position_embeddings": 32,)", 128},
                                       {R"("model_max_length": 1e30,)", 256}}) {
    const Model model = described(decoder("Qwen3", keys + std::string(R"(
        "max_position_embeddings": 64, "rope_scaling": {"type": "linear", "factor": 4})")));
    EXPECT_EQ(model.metadata.count("qwen3.context_length"), expected) << keys;
  }
}

TEST_F(Architectures, WindowedLayersFollowPruning) {
  const std::string source = decoder(
      "Qwen2", R"("sliding_window": 9, "max_window_layers": 1, "use_sliding_window": true)");
  EXPECT_THAT(described(source).metadata.i32s(kWindowedLayersKey), ElementsAre(0, 1));
  quantize(source, path("pruned"), {.pruned_layers = {0}});
  EXPECT_THAT(gguf_keys(path("pruned")).i32s(kWindowedLayersKey), ElementsAre(1));
}

TEST_F(Architectures, AWindowGivesTheSameLogitsInAnyBatches) {
  const std::string source = decoder("Mistral", R"("sliding_window": 41)");
  const std::vector<float> whole = logits_in_steps(source, 140, 140);
  EXPECT_TRUE(logits_in_steps(source, 140, 1) == whole);
  EXPECT_TRUE(logits_in_steps(source, 140, 35) == whole);
}

TEST_F(Architectures, WhatGgufCannotExpressIsRefusedButUnpacked) {
  for (const auto& [family, settings, message] : std::vector<std::array<std::string, 3>>{
           {"Qwen2", R"("hidden_act": "relu")", R"("hidden_act" is "relu")"},
           {"Qwen3", R"("rope_scaling": {"type": "longrope"})", R"("type" is "longrope")"},
           {"Qwen3", R"("is_causal": false)", R"("is_causal" is false)"},
           {"Llama", R"("use_bidirectional_attention": true)", "use_bidirectional_attention"},
           {"Llama", R"("per_layer_config": {"1": {"rms_norm_eps": 1}})", "per_layer_config"},
           {"Qwen2", R"("rope_parameters": {"full_attention": {"rope_theta": 5}})",
            R"("rope_parameters" is)"},
           {"Qwen3", R"("rope_scaling": {"type": "llama3"})", R"("type" is "llama3")"},
           {"Llama", R"("partial_rotary_factor": 0.5)", R"("partial_rotary_factor" is 0.5)"},
           {"Mistral", R"("layer_types": ["full_attention", "linear"])", R"("layer_types" is)"},
           {"Gemma", "", R"(architecture "GemmaForCausalLM" is not supported)"},
           {"DeepseekV4", R"("model_type": "deepseek_v4")", "DeepSeek V4 and LILO"}}) {
    EXPECT_THAT(refusal_of(decoder(family, settings)),
                AllOf(HasSubstr("config.json: "), HasSubstr(message), HasSubstr("kconv dequant")));
    dequant(path("decoder"), path("plain"), {}, {.force = true});
  }
}

TEST_F(Architectures, DenseLayersAmongQwensExpertsAreRefusedButUnpacked) {
  const RawTensors dense = read_tensors(decoder("Qwen3"));
  for (const std::string key : {"mlp_only_layers", "decoder_sparse_step"}) {
    const std::string source =
        decoder("Qwen3Moe", fmt::format(R"("{}": {})", key, key.starts_with("mlp") ? "[0]" : "2"));
    edit_tensors(source, [&](RawTensors& tensors) {
      std::erase_if(tensors, [](const auto& t) { return t.first.starts_with("model.layers.0."); });
      for (const auto& named : dense) {
        if (named.first.starts_with("model.layers.0.")) tensors.insert(named);
      }
    });
    EXPECT_THAT(refusal_of(source), AllOf(HasSubstr(key), HasSubstr("kconv dequant")));
    dequant(source, path(key));
  }
}

TEST_F(Architectures, SettingsThatContradictEachOtherAreRefused) {
  for (
      const auto& [settings, message] : std::map<std::string, std::string>{
          {R"("rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "yarn", "factor": 4})",
           R"("rope_scaling" and "rope_parameters" disagree)"},
          {R"("rope_parameters": {"rope_theta": 7}, "rope_scaling": {"type": "default"})",
           R"("rope_scaling" and "rope_parameters" disagree)"},
          {R"("rope_parameters": {"type": "yarn"}, "rope_scaling": {"type": "yarn", "truncate": false})",
           R"("rope_scaling" and "rope_parameters" disagree)"},
          {R"("model_type": "granite")", R"("model_type" is "granite")"},
          {R"("auto_map": {"AutoModelForCausalLM": "mine.LoopedForCausalLM"})",
           "own code, mine.LoopedForCausalLM"},
          {R"("layer_types": ["full_attention"])", "a type for each layer"},
          {R"("num_experts_per_tok": 4)", "at most the number of experts"},
          {R"("architectures": null)", R"(has no "architectures")"}}) {
    EXPECT_THAT(refusal_of(decoder("Mixtral", settings)), HasSubstr(message));
  }
  const Model model =
      described(decoder("Mixtral", R"("rope_scaling": {"type": "linear", "factor": 4},
      "rope_parameters": {"rope_type": "linear", "factor": 4.0})"));
  EXPECT_EQ(model.metadata.real("llama.rope.scaling.factor"), 4);
}

TEST_F(Architectures, DeepSeekV2RoutesBySoftmax) {
  const std::string source = copy_of("kimi-k2");
  const std::string config = source + "/config.json";
  edit_tensors(source, [](RawTensors& tensors) {
    std::erase_if(tensors, [](const auto& t) { return t.first.ends_with("correction_bias"); });
  });
  replace_in_file(config, "DeepseekV3ForCausalLM", "DeepseekV2ForCausalLM");
  replace_in_file(config, R"("n_group": 1)", R"("n_group": 2)");
  for (const auto& [key, from, to] :
       std::vector<std::array<std::string, 3>>{{"scoring_func", R"("sigmoid")", R"("softmax")"},
                                               {"norm_topk_prob", "true", "false"},
                                               {"topk_method", R"("noaux_tc")", R"("greedy")"}}) {
    EXPECT_THAT(refusal_of(source), HasSubstr(fmt::format(R"("{}" is {})", key, from)));
    replace_in_file(config, key + "\": " + from, key + "\": " + to);
  }
  EXPECT_EQ(described(source).metadata.count("deepseek2.expert_gating_func"), 1);
  EXPECT_EQ(described(source).metadata.count("deepseek2.expert_group_count"), 1);
  replace_in_file(config, "greedy", "group_limited_greedy");
  EXPECT_EQ(described(source).metadata.count("deepseek2.expert_group_count"), 2);
  EXPECT_THAT(described(source).incompatibilities, ElementsAre(HasSubstr("its two best")));
}

TEST_F(Architectures, BiasesOfZerosAreDroppedAndOthersRefused) {
  const std::string source = decoder("Qwen2");
  const std::string name = "model.layers.1.mlp.up_proj.bias";
  std::vector<float> values(64);
  const auto set = [&](const std::string& bias) {
    edit_tensors(source, [&](RawTensors& t) { t[bias] = float_tensor(kF16, {64}, values); });
  };
  set(name);
  EXPECT_THAT(rules_of(source), ElementsAre("1 biases that are all zero"));
  set("model.other.bias");
  EXPECT_THAT(refusal_of(source), HasSubstr("model.other.bias\" has no place"));
  values.back() = 1e-4F;
  set(name);
  EXPECT_THAT(refusal_of(source), HasSubstr(name + "\" has no place"));
}

TEST_F(Architectures, ATiedHeadIsDroppedUnlessItDiffers) {
  const std::string source = decoder("Qwen3", R"("tie_word_embeddings": true)");
  EXPECT_NE(described(source).find("output.weight"), nullptr);
  edit_tensors(source, [](RawTensors& t) { t["lm_head.weight"] = t["model.embed_tokens.weight"]; });
  EXPECT_THAT(rules_of(source), ElementsAre("1 a head that is tied to the embedding"));
  edit_tensors(source, [](RawTensors& t) { t.erase("lm_head.weight"); });
  EXPECT_EQ(described(source).find("output.weight"), nullptr);
  replace_in_file(source + "/config.json", "embeddings\": true", "embeddings\": false");
  EXPECT_THAT(refusal_of(source), HasSubstr("lacks tensor \"lm_head.weight\""));
}

TEST_F(Architectures, AnIndexMayListATiedHeadThatWasNotSaved) {
  const std::string source = decoder("Qwen3", R"("tie_word_embeddings": true)");
  edit_tensors(source, [](RawTensors& t) { t.erase("lm_head.weight"); });
  move_path(source + "/model.safetensors", source + "/a.safetensors");
  write_file(source + "/model.safetensors.index.json",
             R"({"weight_map": {"lm_head.weight": "a.safetensors"}})");
  EXPECT_EQ(described(source).find("output.weight"), nullptr);
  replace_in_file(source + "/config.json", "embeddings\": true", "embeddings\": false");
  EXPECT_THAT(refusal_of(source), HasSubstr("which the index places there"));
}

TEST_F(Architectures, AndSoMayThatOfAModelThatIsTiedByDefault) {
  write_file(path("m/config.json"), R"({"model_type": "gemma"})");
  write_tensors(path("m/a.safetensors"), {{"model.embed_tokens.weight", noise_tensor({4, 4})}});
  write_file(path("m/model.safetensors.index.json"),
             R"({"weight_map": {"lm_head.weight": "a.safetensors"}})");
  dequant(path("m"), path("out"));
  EXPECT_EQ(read_tensors(path("out")).size(), 1);
}

TEST_F(Architectures, PredictionLayersAreToldByTheirTensors) {
  const std::string source = copy_of("kimi-k2");
  const auto add = [&](std::initializer_list<const char*> modules) {
    edit_tensors(source, [&](RawTensors& tensors) {
      for (const char* module : modules) {
        tensors[fmt::format("model.layers.3.{}.weight", module)] = noise_tensor({8});
      }
    });
  };
  add({"input_layernorm"});
  EXPECT_THAT(refusal_of(source),
              HasSubstr("model.layers.3.input_layernorm.weight\" has no place"));
  add({"eh_proj", "enorm", "hnorm", "shared_head.head", "shared_head.norm", "embed_tokens"});
  EXPECT_THAT(rules_of(source), testing::Contains("7 multi-token prediction"));
}

TEST_F(Architectures, KimiK25GivesWhatItsTextModelGives) {
  quantize(k2_, path("k2.gguf"));
  extract(k2_, path("k2"));
  const std::vector<float> stored = logits_in_steps(path("k2"));
  for (const std::string& source :
       {wrapped("a", "language_model.model.", "language_model.", "vision_tower.encoder.weight"),
        wrapped("b", "model.language_model.", "", "model.mm_projector.in_proj.weight"),
        wrapped("d", "model.model.", "model.", ""),
        wrapped("c", "language_model.model.", "language_model.", "")}) {
    quantize(source, source + ".gguf", {.name = "kimi-k2"});
    EXPECT_TRUE(read_file(source + ".gguf") == read_file(path("k2.gguf"))) << source;
    extract(source, source + "-store");
    EXPECT_EQ(hash_tree(source + "-store/experts"), hash_tree(path("k2/experts")));
    EXPECT_TRUE(logits_in_steps(source + "-store") == stored);
  }
  write_spine(path("a"), path("spine.gguf"), {.primary_folder = path("a-store/experts")});
  EXPECT_TRUE(logits_in_steps(path("spine.gguf")) == stored);
  dequant(path("a"), path("plain"));
  EXPECT_THAT(rules_of(path("plain")), testing::Contains("1 vision"));
}

TEST_F(Architectures, UnsplitMlaKeepsTheMatrixAndTheLogits) {
  quantize(k2_, path("unsplit.gguf"), {.unsplits_mla = true});
  const GgufMetadata keys = gguf_keys(path("unsplit.gguf"));
  EXPECT_EQ(keys.count("deepseek2.attention.head_count_kv"), 4);
  EXPECT_EQ(keys.count("deepseek2.attention.key_length"), 96 + 32);
  EXPECT_FALSE(keys.has("deepseek2.attention.key_length_mla"));
  EXPECT_TRUE(gguf_tensors(path("unsplit.gguf")).at("blk.1.attn_kv_b.weight") ==
              read_tensors(k2_).at("model.layers.1.self_attn.kv_b_proj.weight"));
  EXPECT_TRUE(logits_in_steps(path("unsplit.gguf")) == logits_in_steps(k2_));
}

TEST_F(Architectures, UnsplitMlaRunsInBlocksThatSpanItsRows) {
  const std::string source = copy_of("kimi-k2");
  replace_in_file(source + "/config.json", R"("kv_lora_rank": 128)", R"("kv_lora_rank": 256)");
  edit_tensors(source, [](RawTensors& tensors) {
    for (auto& [name, tensor] : tensors) {
      if (name.ends_with("kv_b_proj.weight")) tensor = noise_tensor({tensor.shape[0], 256});
      if (name.ends_with("mqa.weight")) tensor = noise_tensor({256 + 32, 256});
      if (name.ends_with("kv_a_layernorm.weight")) tensor = noise_tensor({256});
    }
  });
  const auto as = [](const std::string& type) {
    return TypeOptions{.rules = {TypeRule("attn_kv_b=" + type, "")}};
  };
  quantize(source, path("blocks.gguf"), {.types = as("Q4_K"), .unsplits_mla = true});
  requantize(path("blocks.gguf"), path("floats.gguf"),
             {.types = as("F32"), .allows_requantizing = true});
  EXPECT_TRUE(logits_in_steps(path("blocks.gguf")) == logits_in_steps(path("floats.gguf")));
}

TEST_F(Architectures, UnsplitMlaIsRefusedWhereItMeansNothing) {
  const auto refusal = [&](const auto& convert, const std::string& source) {
    return failure_of(ErrorKind::kUsage, [&] {
      convert(source, path("out"), {.unsplits_mla = true}, {}, system_files());
    });
  };
  EXPECT_THAT(refusal(quantize, decoder("Qwen3")), HasSubstr("holds a Qwen3ForCausalLM"));
  quantize(k2_, path("split.gguf"));
  EXPECT_THAT(refusal(requantize, path("split.gguf")), HasSubstr("convert the checkpoint"));
}

TEST_F(Architectures, AnImatrixOfTheOtherLayoutIsNamed) {
  const auto warnings = [&](const std::string& entry, bool unsplits) {
    write_imatrix(path("imatrix"), {{"blk.0.attn_q_a.weight", {std::vector(256, 2.0F), {1}}},
                                    {entry, {std::vector(128, 2.0F), {1}}}});
    const Imatrix imatrix = read_imatrix(system_files(), path("imatrix"));
    const Checkpoint checkpoint(system_files(), k2_);
    return plan_quantize(Weights(checkpoint), path("out"),
                         {.types = {.mix = &mix_named("Q4_0")},
                          .imatrix = &imatrix,
                          .unsplits_mla = unsplits})
        .warnings;
  };
  EXPECT_THAT(warnings("blk.0.attn_v_b.weight", true),
              ElementsAre(HasSubstr("calibrate on a GGUF written with --unsplit-mla")));
  EXPECT_THAT(warnings("blk.0.attn_kv_b.weight", false),
              ElementsAre(HasSubstr("with attn_kv_b whole, so calibrate on the checkpoint")));
}

}  // namespace
}  // namespace kconv
