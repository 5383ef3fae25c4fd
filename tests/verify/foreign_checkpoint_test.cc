// Another tool's checkpoint, compared with its source.
#include <filesystem>
#include <regex>

#include "tests/support/verdicts.h"

namespace kconv {
namespace {

TEST_F(FalsePass, AnotherToolsCheckpointIsJudgedByItsConfigAndEveryTensor) {
  const std::string source = case_model("eos-list");
  dequant(source, path("a"));
  remove_path(path("a.kconv"));
  EXPECT_THAT(problems("a", {.source = source}), IsEmpty());
  replace_in_file(path("a/config.json"), "\"rms_norm_eps\"", "\"rms_norm_eps\": 0.5, \"was\"");
  EXPECT_THAT(problems("a", {.source = source}), ElementsAre(HasSubstr("layer_norm_rms_epsilon")));

  // With no known architecture, and a tensor of integers.
  for (const std::string name : {"b", "c"}) {
    for (const char* file : {"config.json", "added_tokens.json", "generation_config.json"}) {
      write_file(path(name + "/" + file), R"({"model_type": ")" + name + "\"}");
    }
    write_tensors(path(name + "/model.safetensors"), {{"ids", {"I32", {1}, "abc" + name}}});
  }
  EXPECT_THAT(problems("b", {.source = path("c")}),
              ElementsAre("differs model_type", "unchecked ", "large_error ids"));
  EXPECT_THAT(verdict("b", {.source = path("c")}).warnings,
              ElementsAre(HasSubstr("generation_config.json")));
}

class ASavedAgainCheckpoint : public FalsePass {
 protected:
  // Makes "a", in which each name is what `rename` gives. An empty one drops the tensor.
  void save_again(const std::string& source,
                  const std::function<std::string(const std::string&)>& rename) const {
    dequant(source, path("a"));
    remove_path(path("a.kconv"));
    edit_tensors(path("a"), [&](RawTensors& tensors) {
      for (const auto& [name, tensor] : std::exchange(tensors, {})) {
        if (!rename(name).empty()) tensors[rename(name)] = tensor;
      }
    });
  }
};

// The names in these are those that transformers 5.27 saves.
TEST_F(ASavedAgainCheckpoint, MayNameItsBody) {
  write_tensors(path("b/model.safetensors"), {{"h.0.weight", noise_tensor({32})}});
  write_tensors(path("c/model.safetensors"), {{"transformer.h.0.weight", noise_tensor({32})}});
  write_tensors(path("d/model.safetensors"), {{"_orig_mod.h.0.weight", noise_tensor({32})}});
  for (const std::string name : {"b", "c", "d"}) write_file(path(name + "/config.json"), "{}");
  EXPECT_THAT(problems("c", {.source = path("b")}), IsEmpty());
  EXPECT_THAT(problems("b", {.source = path("c")}), IsEmpty());
  EXPECT_THAT(problems("d", {.source = path("b")}),
              ElementsAre("stray _orig_mod.h.0.weight", "missing h.0.weight"));
}

TEST_F(ASavedAgainCheckpoint, MayHaveATiedPairUnderTheOtherName) {
  const std::string source = case_model("tied-head-only");
  const std::string embedding = "model.embed_tokens.weight";
  save_again(source,
             [&](const std::string& name) { return name == "lm_head.weight" ? embedding : name; });
  EXPECT_THAT(problems("a", {.source = source}), IsEmpty());
  patch_tensor(path("a"), embedding, std::string(64, '\0'));
  EXPECT_THAT(problems("a", {.source = source}),
              testing::Contains("large_error token_embd.weight"));
}

TEST_F(ASavedAgainCheckpoint, MayLackAValueHead) {
  const std::string source = case_model("value-head");
  save_again(source,
             [](const std::string& name) { return name.starts_with("v_head") ? "" : name; });
  const Verdict found = verdict("a", {.source = source});
  EXPECT_THAT(found.problems, IsEmpty());
  EXPECT_THAT(found.warnings, ElementsAre(HasSubstr("v_head")));
}

TEST_F(ASavedAgainCheckpoint, MayHaveFusedExperts) {
  const std::string source = data_path("kimi-k2");
  const std::string experts = "model.layers.1.mlp.experts.";
  const auto fuse = [&](const char* first, const char* second) {
    remove_path(path("a"));
    save_again(source, [](const std::string& name) { return name; });
    edit_tensors(path("a"), [&](RawTensors& tensors) {
      RawTensor gate_up = tensors.at(experts + "0.gate_proj.weight");
      RawTensor down = tensors.at(experts + "0.down_proj.weight");
      gate_up.bytes = down.bytes = "";
      uint64_t count = 0;
      const auto take = [&](const char* role) {
        return tensors.extract(fmt::format("{}{}.{}_proj.weight", experts, count, role))
            .mapped()
            .bytes;
      };
      for (; tensors.contains(fmt::format("{}{}.up_proj.weight", experts, count)); ++count) {
        gate_up.bytes += take(first);
        gate_up.bytes += take(second);
        down.bytes += take("down");
      }
      gate_up.shape = {count, 2 * gate_up.shape[0], gate_up.shape[1]};
      down.shape = {count, down.shape[0], down.shape[1]};
      tensors[experts + "gate_up_proj"] = gate_up;
      tensors[experts + "down_proj"] = down;
    });
    return problems("a", {.source = source});
  };
  EXPECT_THAT(fuse("gate", "up"), IsEmpty());
  EXPECT_THAT(fuse("up", "gate"), ElementsAre("large_error blk.1.ffn_gate_exps.weight",
                                              "large_error blk.1.ffn_up_exps.weight"));
}

TEST_F(ASavedAgainCheckpoint, FailsWithoutItsSlidingWindow) {
  const std::string source = copy_of("checkpoints/yarn-context/Cedar-Cedar-Instruct", "source");
  save_again(source, [](const std::string& name) { return name; });
  const std::string config = read_file(source + "/config.json");
  const size_t end = config.rfind('}');
  write_file(source + "/config.json", config.substr(0, end) + R"(, "use_sliding_window": true,
      "sliding_window": 8, "max_window_layers": 0})");
  EXPECT_THAT(problems("a", {.source = source}),
              ElementsAre("differs qwen2.attention.sliding_window"));
}

// Llama 3.1 is published with a factor of 8, and 3.2 with one of 32.
TEST_F(ASavedAgainCheckpoint, FailsWithOtherScalingOfLlama3) {
  const std::string plain = case_model("sampling-defaults");
  for (const std::string factor : {"8", "32"}) {
    for (const std::string& name : list_tree(plain)) {
      write_file(path(factor + "/" + name), read_file(plain + "/" + name));
    }
    replace_in_file(path(factor + "/config.json"), R"("rope_theta")",
                    R"("rope_scaling": {"rope_type": "llama3", "factor": )" + factor +
                        R"(, "low_freq_factor": 1, "high_freq_factor": 4,
                        "original_max_position_embeddings": 64}, "rope_theta")");
  }
  for (const char* name : {"8", "sampling-defaults"}) {
    EXPECT_THAT(problems(name, {.source = path("32")}), ElementsAre("differs rope_scaling"));
  }
  replace_in_file(path("8/config.json"), R"("factor": 8)", R"("factor": 32.0)");
  EXPECT_THAT(problems("8", {.source = path("32")}), IsEmpty());
}

TEST_F(ASavedAgainCheckpoint, IsJudgedByItsModulesToo) {
  const std::string model = "checkpoints/qwen3-reranker/Qwen3-Reranker-Tundra";
  const std::string source = copy_of(model, "source");
  const std::string copy = copy_of(model, "copy");
  replace_in_file(copy + "/1_LogitScore/config.json", "257", "256");
  EXPECT_THAT(problems("copy", {.source = source}), ElementsAre("differs true_token_id"));

  for (const std::string& folder : {source, copy}) {
    replace_in_file(folder + "/config.json", R"("silu")", R"("relu")");  // which no GGUF has
  }
  EXPECT_THAT(problems("copy", {.source = source}), ElementsAre("differs true_token_id"));
  remove_path(copy + "/modules.json");
  EXPECT_THAT(verdict("copy", {.source = source}).warnings,
              testing::Contains(HasSubstr("modules.json: is only in the source")));
}

// The keys are those of transformers' Kimi_K25Config.
TEST_F(ASavedAgainCheckpoint, IsJudgedByWhatOnlyItsLoaderReads) {
  for (const std::string size : {"1", "2"}) {
    const std::string folder = copy_of("kimi-k3", size);
    replace_in_file(folder + "/config.json", R"("text_config")",
                    fmt::format(R"("vision_config": {{"merge_kernel_size": [{0}, {0}]}},
                                   "image_token_id": 40{0}, "text_config")",
                                size));
    write_file(folder + "/preprocessor_config.json", R"({"image_std": )" + size + "}");
    write_file(folder + "/tokenization_kimi.py", "x = " + size);
  }
  EXPECT_THAT(problems("1", {.source = path("2")}),
              ElementsAre("differs image_token_id", "differs vision_config.merge_kernel_size"));
  EXPECT_THAT(verdict("1", {.source = path("2")}).warnings,
              ElementsAre(HasSubstr("preprocessor_config.json: differs"),
                          HasSubstr("tokenization_kimi.py: differs")));
}

// Which entries name a module is as in transformers' should_convert_module() and in GPTQModel.
TEST_F(FalsePass, AConfigMustSayWhichModulesArePacked) {
  const auto judged = [&](const std::string& name, std::string_view from, std::string_view to) {
    for (const std::string& folder : {name, std::string("a")}) remove_path(path(folder));
    const std::string source = case_model(name);
    std::filesystem::copy(source, path("a"));
    replace_in_file(path("a/config.json"), from, to);
    return problems("a", {.source = source});
  };
  const auto fails = ElementsAre("differs quantization_config");
  const std::string query = "model.layers.0.self_attn.q_proj";
  EXPECT_THAT(judged("fbgemm-fp8", query, "q_proj"), IsEmpty());
  EXPECT_THAT(judged("fbgemm-fp8", query, "model.layers.*.self_attn"), IsEmpty());
  EXPECT_THAT(judged("fbgemm-fp8", query, "visual"), fails);
  EXPECT_THAT(judged("fbgemm-fp8", "lm_head", "model.layers.0.mlp.gate"), IsEmpty());
  EXPECT_THAT(judged("fbgemm-fp8", "lm_head", "model.layers.0.mlp"), fails);
  const auto with_key = [&](const std::string& key) {
    return judged("awq-symmetric", R"("bits")", key + R"(, "bits")");
  };
  EXPECT_THAT(with_key(R"("modules_to_not_convert": ["gate"])"), IsEmpty());
  EXPECT_THAT(with_key(R"("modules_to_not_convert": ["down_proj"])"), fails);
  EXPECT_THAT(with_key(R"("dynamic": {"-:.*attn.*": {}})"), fails);
  EXPECT_THAT(judged("awq-symmetric", R"("awq")", R"("hqq")"), ElementsAre("unchecked "));
}

TEST_F(FalsePass, AnUnknownModelMayNotLoseItsTokenizerOrASetting) {
  const auto write = [&](const std::string& name, const std::string& keys) {
    write_tensors(path(name + "/model.safetensors"), {{"h.0.weight", noise_tensor({32})}});
    write_file(path(name + "/config.json"), "{" + keys + "}");
    write_file(path(name + "/tokenizer.json"), "{}");
  };
  const auto judged = [&](const std::string& keys) {
    write("a", keys);
    return problems("a", {.source = path("source")});
  };
  write("source", R"("transformers_version": "4", "rope_theta": 5e5)");
  EXPECT_THAT(judged(R"("transformers_version": "4")"), ElementsAre("unchecked rope_theta"));
  EXPECT_THAT(judged(R"("rope_parameters": {"rope_theta": 1e4})"),
              ElementsAre("differs rope_theta"));
  EXPECT_THAT(judged(R"("rope_parameters": {"rope_theta": 500000})"), IsEmpty());
  write_file(path("source/generation_config.json"), R"({"eos_token_id": 1})");
  write_file(path("a/generation_config.json"), R"({"eos_)");
  EXPECT_THAT(problems("a", {.source = path("source")}), ElementsAre("malformed "));
  remove_path(path("a/generation_config.json"));
  remove_path(path("a/tokenizer.json"));
  EXPECT_THAT(problems("a", {.source = path("source")}), ElementsAre("missing "));
}

TEST_F(FalsePass, AScaleOfActivationsMustBeUsable) {
  const std::string source = case_model("fbgemm-fp8");
  const std::string name = "model.layers.0.mlp.up_proj.input_scale";
  std::filesystem::copy(source, path("a"));
  replace_in_file(path("a/config.json"), R"("modules_to)",
                  R"("activation_scheme": "static", "modules_to)");
  EXPECT_THAT(problems("a", {.source = source}), ElementsAre("missing quantization_config"));
  for (const float scale : {0.0F, NAN, 2.0F}) {
    edit_tensors(path("a"), [&](RawTensors& tensors) {
      for (const std::string role : {"gate", "up", "down"}) {
        tensors["model.layers.0.mlp." + role + "_proj.input_scale"] =
            float_tensor(kF32, {1}, std::vector{role == "up" ? scale : 1.0F});
      }
    });
    EXPECT_EQ(problems("a", {.source = source}).empty(), scale == 2);
  }
  EXPECT_THAT(verdict("a", {.source = source}).warnings,
              ElementsAre(HasSubstr("3 scales of activations")));
  std::filesystem::copy(path("a"), path("b"));
  EXPECT_THAT(verdict("b", {.source = path("a")}).warnings, IsEmpty());
  edit_tensors(path("b"), [&](RawTensors& tensors) { tensors.erase(name); });
  EXPECT_THAT(problems("b", {.source = path("a")}), ElementsAre("missing " + name));
  EXPECT_THAT(problems("b", {.source = source}), ElementsAre("missing quantization_config"));
}

TEST_F(FalsePass, APackedModelWithOtherNormsIsLeftToCompare) {
  const std::string source = case_model("awq-symmetric");
  std::filesystem::copy(source, path("a"));
  const auto change = [&](const std::string& name) {
    edit_tensors(path("a"),
                 [&](RawTensors& tensors) { tensors[name] = noise_tensor(tensors[name].shape); });
  };
  change("model.layers.0.input_layernorm.weight");
  EXPECT_THAT(problems("a", {.source = source}), ElementsAre("unchecked "));
  change("model.embed_tokens.weight");
  EXPECT_THAT(problems("a", {.source = source}), testing::Each(HasSubstr("large_error")));
}

TEST_F(FalsePass, ACheckpointsSamplingDefaultsAreCompared) {
  const std::string source = case_model("sampling-defaults");
  std::filesystem::copy(source, path("a"));
  replace_in_file(path("a/generation_config.json"), R"("temperature")",
                  R"("temperature": 5, "length_penalty")");
  EXPECT_THAT(verdict("a", {.source = source}).warnings,
              ElementsAre(HasSubstr("general.sampling.temp"), HasSubstr("length_penalty")));
}

TEST_F(FalsePass, AnotherClassIsNamed) {
  for (const std::string name : {"MPTForCausalLM", "MptForCausalLM"}) {
    write_tensors(path(name + "/model.safetensors"), {{"h.0.weight", noise_tensor({32})}});
    write_file(path(name + "/config.json"), R"({"architectures": [")" + name + R"("]})");
  }
  const VerifyOptions options{.source = path("MPTForCausalLM")};
  EXPECT_THAT(problems("MptForCausalLM", options), IsEmpty());
  EXPECT_THAT(verdict("MptForCausalLM", options).warnings, ElementsAre(HasSubstr("architectures")));
}

// With "rstrip", the tokenizers library drops the spaces that follow the token.
TEST_F(ASavedAgainCheckpoint, FailsWithoutARuleOfItsTokenizer) {
  const std::string source = case_model("yarn-context");
  save_again(source, [](const std::string& name) { return name; });
  const std::string tokenizer = source + "/tokenizer.json";
  write_file(tokenizer, std::regex_replace(read_file(tokenizer), std::regex(R"("rstrip": ?false)"),
                                           R"("rstrip": true)"));
  EXPECT_THAT(problems("a", {.source = source}), ElementsAre("differs kconv.tokenizer.rstrip_ids"));
}

TEST_F(FalsePass, ACheckpointThatCannotDecodeOrLoadIsFound) {
  const std::string name = "checkpoints/lora-beside-base/Saffron-Saffron-Chat";
  const std::string source = copy_of(name, "source");
  replace_in_file(copy_of(name, "a") + "/tokenizer.json", "\"decoder\"", "\"lost\"");
  replace_in_file(copy_of(name, "b") + "/config.json", "\"vocab_size\"",
                  R"("pad_token_id": 99999, "vocab_size")");
  EXPECT_THAT(problems("a", {.source = source}), ElementsAre("differs decoder"));
  EXPECT_THAT(problems("b", {.source = source}), ElementsAre("differs pad_token_id"));
}

TEST_F(FalsePass, AFolderOfTemplatesIsAStray) {
  dequant(data_path("kimi-k2"), path("a"));
  write_file(path("a/additional_chat_templates/default.jinja"), "{{ messages }}");
  EXPECT_THAT(problems("a", {}), ElementsAre(HasSubstr("stray")));
}

TEST_F(FalsePass, ASettingThatIsFoldedIntoTheWeightsIsCompared) {
  replace_in_file(copy_of("scribe", "a") + "/config.json", "{", R"({"rope_interleave": false,)");
  EXPECT_THAT(problems("a", {.source = data_path("scribe")}),
              ElementsAre("differs rope_interleave"));
}

TEST_F(FalsePass, TheKeysThatChooseWhatTransformersLoadsAreCompared) {
  const std::string name = "checkpoints/lora-beside-base/Saffron-Saffron-Chat";
  const VerifyOptions options{.source = copy_of(name, "source")};
  replace_in_file(copy_of(name, "a") + "/config.json", "\"model_type\"", "\"lost\"");
  EXPECT_THAT(problems("a", options), ElementsAre("differs model_type"));
  replace_in_file(copy_of(name, "b") + "/config.json", "\"vocab_size\"",
                  R"("dtype": "float8_e4m3fn", "vocab_size")");
  EXPECT_THAT(problems("b", options), ElementsAre("differs dtype"));
  for (const std::string key : {"layer_types", "transformers_weights"}) {
    replace_in_file(
        copy_of(name, key) + "/config.json", "{",
        fmt::format(R"({{"{}": {},)", key, key == "layer_types" ? "[]" : R"("x.safetensors")"));
    EXPECT_THAT(problems(key, options), testing::Contains("differs " + key));
  }
  replace_in_file(copy_of(name, "c") + "/tokenizer_config.json", "\"tokenizer_class\"",
                  R"("tokenizer_class": "BertTokenizer", "was")");
  EXPECT_THAT(verdict("c", options).warnings, testing::Contains(HasSubstr("tokenizer_class")));
}

TEST_F(FalsePass, ANullIsASettingInAnUnknownArchitecture) {
  for (const auto& [name, config] : {std::pair{"a", R"({"sliding_window": 4})"},
                                     {"b", R"({"sliding_window": null, "hidden_act": "relu"})"}}) {
    write_tensors(path(name) + "/model.safetensors", {{"weight", noise_tensor({32})}});
    write_file(path(name) + "/config.json", config);
  }
  EXPECT_THAT(problems("a", {.source = path("b")}),
              ElementsAre("unchecked hidden_act", "differs sliding_window"));
}

TEST_F(FalsePass, ATokenBeyondTheEmbeddingIsFound) {
  const std::string name = "checkpoints/lora-beside-base/Saffron-Saffron-Chat";
  const uint64_t rows =
      Checkpoint(system_files(), data_path(name)).config()["vocab_size"].count().value_or(0);
  write_file(copy_of(name, "a") + "/added_tokens.json", fmt::format(R"({{"hello": {}}})", rows));
  EXPECT_THAT(problems("a", {.source = data_path(name)}), ElementsAre(HasSubstr("differs")));
}

}  // namespace
}  // namespace kconv
