// Another tool's GGUF or checkpoint, compared with its source.
#include <filesystem>
#include <regex>

#include "tests/support/verdicts.h"
#include "verify/keys.h"
#include "verify/load_faults.h"

namespace kconv {
namespace {

class AnotherToolsGguf : public FalsePass {
 protected:
  AnotherToolsGguf() {
    quantize(source_, path("own.gguf"));
    keys_ = gguf_keys(path("own.gguf"));
    tensors_ = gguf_tensors(path("own.gguf"));
  }

  Verdict judged(const std::function<void(GgufMetadata&)>& edit) const {
    GgufMetadata keys = keys_;
    edit(keys);
    write_gguf(path("a.gguf"), keys, tensors_);
    return verdict("a.gguf", {.source = source_, .sample = 1});
  }
  std::vector<std::string> bad_keys(const std::function<void(GgufMetadata&)>& edit) const {
    std::vector<std::string> found;
    for (const Problem& problem : judged(edit).problems) found.push_back(problem.key);
    return found;
  }
  static void remove(GgufMetadata& keys, std::string_view name) {
    keys.remove_if([&](std::string_view key) { return key == name; });
  }

  const std::string source_ = data_path("kimi-k2");
  GgufMetadata keys_;
  RawTensors tensors_;
};

TEST_F(AnotherToolsGguf, FailsByTheNameOfAKeyThatChangesTheModel) {
  for (const char* key :
       {"deepseek2.rope.freq_base", "deepseek2.attention.layer_norm_rms_epsilon",
        "deepseek2.rope.scaling.factor", "deepseek2.expert_weights_scale",
        "deepseek2.rope.scaling.attn_factor", "deepseek2.attention.temperature_scale"}) {
    EXPECT_THAT(bad_keys([&](GgufMetadata& keys) { keys.set_f32(key, 10); }), ElementsAre(key));
  }
  for (const char* key : {"deepseek2.expert_used_count", "deepseek2.expert_gating_func",
                          "deepseek2.pooling_type", "prism.hadamard.version"}) {
    EXPECT_THAT(bad_keys([&](GgufMetadata& keys) { keys.set_u32(key, 1); }), ElementsAre(key));
  }
  // llama.cpp's defaults for these are not the model's.
  for (const char* key :
       {"deepseek2.rope.freq_base", "deepseek2.expert_weights_norm", "deepseek2.expert_gating_func",
        "tokenizer.ggml.pre", "deepseek2.context_length"}) {
    EXPECT_THAT(bad_keys([&](GgufMetadata& keys) { remove(keys, key); }), ElementsAre(key));
  }
}

// llama-model-loader.cpp throws "has wrong type" for each.
TEST_F(AnotherToolsGguf, FailsForTheRightValueInAnotherType) {
  for (const char* key : {"deepseek2.context_length", "tokenizer.ggml.eos_token_id"}) {
    EXPECT_THAT(bad_keys([&](GgufMetadata& keys) { keys.set_u64(key, keys_.count(key)); }),
                ElementsAre(key));
  }
  const char* name = "general.name";
  EXPECT_THAT(bad_keys([&](GgufMetadata& keys) { keys.set_u32(name, 3); }), ElementsAre(name));
  EXPECT_THAT(bad_keys([&](GgufMetadata& keys) { keys.set_string(name, "Delphi-3B"); }),
              ElementsAre(name));
  const std::string key = "deepseek2.rope.freq_base";
  const auto base = static_cast<uint32_t>(keys_.real(key));
  EXPECT_THAT(bad_keys([&](GgufMetadata& keys) { keys.set_u32(key, base); }), ElementsAre(key));
  KeyEdits edits;
  edits.set(key + "=int:500");
  edits.apply(keys_);
  EXPECT_EQ(keys_.real(key), 500);
  edits.set("deepseek2.context_length=float:8");
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { edits.apply(keys_); }), HasSubstr("a uint32"));
}

// llama-model.cpp and llama-vocab.cpp assert these.
TEST_F(AnotherToolsGguf, FailsForWhatLlamaCppAbortsOn) {
  EXPECT_THAT(bad_keys([](GgufMetadata& keys) {
                keys.set_u32("deepseek2.expert_group_count", 2);
                keys.set_u32("deepseek2.expert_group_used_count", 2);
                keys.set_f32s("tokenizer.ggml.scores", std::array{0.0F});
              }),
              ElementsAre("deepseek2.expert_group_used_count", "tokenizer.ggml.scores"));
  GgufMetadata dense;
  dense.set_string("general.architecture", "llama");
  dense.set_u32("llama.context_length", 8);
  dense.set_u32("llama.expert_used_count", 2);
  dense.set_strings("tokenizer.ggml.tokens", std::vector<std::string>(2, "[PAD]"));
  EXPECT_THAT(load_faults(dense), ElementsAre(testing::Key("llama.expert_used_count"),
                                              testing::Key("tokenizer.ggml.tokens")));

  Shape& shape = tensors_.at("output.weight").shape;
  shape.insert(shape.begin() + 1, 1);
  EXPECT_THAT(judged([](GgufMetadata&) {}).problems,
              ElementsAre(testing::Field(&Problem::tensor, "output.weight")));
}

TEST_F(AnotherToolsGguf, IsWarnedOfKeysThatLlamaCppReadsOtherwise) {
  const Verdict found = judged([&](GgufMetadata& keys) {
    keys.set_u32("kconv.context_length", keys.count("deepseek2.context_length"));
    keys.set_u32("deepseek2.context_length", 16);
    keys.set_f32("deepseek2.rope.scaling.yarn_attn_factor", 9);
  });
  EXPECT_THAT(found.warnings,
              ElementsAre(HasSubstr("yarn_attn_factor"), HasSubstr("context_length")));
}

TEST_F(FalsePass, ATensorThatLlamaCppNeedsInF32IsFound) {
  const std::string source = data_path("kimi-k3");
  quantize(source, path("own.gguf"), {.allows_incompatible = true});
  RawTensors tensors = gguf_tensors(path("own.gguf"));
  for (const char* name : {"output_norm.weight", "blk.0.ssm_a", "blk.0.ssm_conv1d_q.weight"}) {
    RawTensor& tensor = tensors.at(name);
    tensor = float_tensor(kF16, tensor.shape, tensor.as<float>());
  }
  write_gguf(path("a.gguf"), gguf_keys(path("own.gguf")), tensors);
  EXPECT_THAT(problems("a.gguf", {.source = source}),
              testing::UnorderedElementsAre("differs output_norm.weight", "differs blk.0.ssm_a",
                                            "differs blk.0.ssm_conv1d_q.weight"));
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

TEST_F(AnotherToolsGguf, FailsForAnotherVocabulary) {
  for (const char* key : {"tokenizer.ggml.tokens", "tokenizer.ggml.merges"}) {
    const std::vector<std::string_view> views = keys_.strings(key);
    std::vector<std::string> swapped(views.begin(), views.end());
    std::swap(swapped[40], swapped[41]);
    EXPECT_THAT(bad_keys([&](GgufMetadata& keys) { keys.set_strings(key, swapped); }),
                ElementsAre(key));
  }
  std::vector<int32_t> types = keys_.i32s("tokenizer.ggml.token_type");
  types[40] = 3;
  EXPECT_THAT(bad_keys([&](GgufMetadata& keys) {
                keys.set_i32s("tokenizer.ggml.token_type", types);
                keys.set_string("tokenizer.ggml.pre", "qwen2");
                keys.set_bool("tokenizer.ggml.add_bos_token", true);
              }),
              ElementsAre("tokenizer.ggml.add_bos_token", "tokenizer.ggml.pre",
                          "tokenizer.ggml.token_type"));
}

// llama.cpp's converter writes this score from a tokenizer.json. "abc" is then cut as "ab", "c".
TEST_F(FalsePass, OneScoreForEveryTokenIsAnotherVocabulary) {
  const auto write = [&](const std::string& name, const std::vector<float>& scores) {
    GgufMetadata keys;
    keys.set_string("general.architecture", "other");
    keys.set_string("tokenizer.ggml.model", "llama");
    keys.set_strings("tokenizer.ggml.tokens", std::vector<std::string>{"a", "b", "c", "bc", "ab"});
    keys.set_f32s("tokenizer.ggml.scores", scores);
    write_gguf(path(name), keys, {{"a", noise_tensor({32})}});
  };
  write("source.gguf", {-3, -3, -3, 0, -1});
  write("a.gguf", std::vector<float>(5, -1000));
  write("copy.gguf", std::vector<float>(5, -1000));
  EXPECT_THAT(problems("a.gguf", {.source = path("source.gguf")}),
              ElementsAre("differs tokenizer.ggml.scores"));
  EXPECT_THAT(problems("copy.gguf", {.source = path("a.gguf")}), IsEmpty());
}

// Each of these changes what llama.cpp computes for some architecture that kconv does not make.
TEST_F(FalsePass, NoDefaultIsAssumedForAnotherArchitecture) {
  GgufMetadata keys;
  keys.set_string("general.architecture", "other");
  keys.set_u32("other.context_length", 8192);
  keys.set_u32("other.expert_count", 8);
  keys.set_string("tokenizer.ggml.model", "bert");
  const GgufMetadata bare = keys;
  keys.set_u32("other.attention.sliding_window", 512);
  keys.set_bool("other.expert_weights_norm", true);
  keys.set_u32("other.rope.scaling.original_context_length", 4096);
  keys.set_bool("tokenizer.ggml.add_sep_token", false);
  keys.set_string("tokenizer.ggml.metaspace.prepend_scheme", "first");
  keys.set_f32("xielu.beta", 0.5F);
  write_gguf(path("source.gguf"), keys, {{"a", noise_tensor({32})}});
  write_gguf(path("a.gguf"), bare, {{"a", noise_tensor({32})}});
  EXPECT_THAT(problems("a.gguf", {.source = path("source.gguf")}),
              ElementsAre(HasSubstr("sliding_window"), HasSubstr("expert_weights_norm"),
                          HasSubstr("original_context_length"), HasSubstr("add_sep_token"),
                          HasSubstr("prepend_scheme"), HasSubstr("xielu.beta")));
}

TEST_F(AnotherToolsGguf, WarnsOfWhatPublishersChoose) {
  const Verdict found = judged([](GgufMetadata& keys) {
    keys.set_u32("deepseek2.context_length", 99);
    keys.set_string("tokenizer.chat_template", "mine");
    keys.set_u32("tokenizer.ggml.bos_token_id", 5);
    keys.set_u32("tokenizer.ggml.eos_token_id", 6);
  });
  EXPECT_THAT(found.problems, IsEmpty());
  for (const char* key : {"context_length", "chat_template", "bos_token_id", "eos_token_id"}) {
    EXPECT_THAT(found.warnings, testing::Contains(HasSubstr(key)));
  }
}

TEST_F(AnotherToolsGguf, PassesInAnotherSpelling) {
  const Verdict found = judged([&](GgufMetadata& keys) {
    keys.set_string("general.name", "Another");
    keys.set_i32s("deepseek2.attention.head_count_kv", std::array{1, 1, 1});
    keys.set_f32("deepseek2.rope.scale_linear", keys.real("deepseek2.rope.scaling.factor"));
    keys.set_bool("deepseek2.attention.causal", true);
    for (const char* key : {"deepseek2.rope.scaling.factor", "deepseek2.expert_group_count",
                            "deepseek2.vocab_size", "tokenizer.ggml.add_bos_token"}) {
      remove(keys, key);
    }
  });
  EXPECT_THAT(found.problems, IsEmpty());
  EXPECT_THAT(found.warnings, IsEmpty());
}

TEST_F(AnotherToolsGguf, FailsForATensorThatTheSourceLacks) {
  tensors_["blk.0.attn_output.bias"] = tensors_.at("output_norm.weight");
  write_gguf(path("a.gguf"), keys_, tensors_);
  EXPECT_THAT(problems("a.gguf", {.source = source_, .sample = 1}),
              ElementsAre("stray blk.0.attn_output.bias"));
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { verdict("a.gguf", {.source = path("a.gguf")}); }),
              HasSubstr("is the source itself"));
}

// The keys are those that llama.cpp's converter writes.
TEST_F(FalsePass, AYarnRampMayBeInKeys) {
  const std::string source = case_model("swish");
  const std::string config = read_file(source + "/config.json");
  write_file(source + "/config.json", config.substr(0, config.rfind('}')) + R"(,
      "rope_scaling": null, "rope_parameters": {"rope_type": "yarn", "rope_theta": 500,
      "factor": 16, "original_max_position_embeddings": 32, "beta_fast": 2, "beta_slow": 0.5}})");
  quantize(source, path("own.gguf"));
  GgufMetadata keys = gguf_keys(path("own.gguf"));
  RawTensors tensors = gguf_tensors(path("own.gguf"));
  ASSERT_EQ(tensors.erase("rope_freqs.weight"), 1U);
  keys.remove_if([](std::string_view key) { return key.starts_with("llama.rope.scaling."); });
  keys.set_string("llama.rope.scaling.type", "yarn");
  keys.set_f32("llama.rope.scaling.factor", 16);
  keys.set_u32("llama.rope.scaling.original_context_length", 32);
  const auto judged = [&] {
    write_gguf(path("a.gguf"), keys, tensors);
    return problems("a.gguf", {.source = source});
  };
  EXPECT_THAT(judged(), testing::Contains("missing rope_freqs.weight"));
  keys.set_f32("llama.rope.scaling.yarn_beta_fast", 2);
  keys.set_f32("llama.rope.scaling.yarn_beta_slow", 0.5F);
  EXPECT_THAT(judged(), IsEmpty());
  EXPECT_THAT(verdict("a.gguf", {.source = source}).warnings, ElementsAre(HasSubstr("YaRN")));
  keys.set_f32("llama.rope.scaling.attn_factor", 2);
  EXPECT_THAT(judged(), ElementsAre("differs llama.rope.scaling.attn_factor"));
}

// "llama-gguf-split a.gguf a" and its --merge leave these names.
TEST_F(FalsePass, AnotherToolsSplitsAndMergeMayHaveTheArtifactsName) {
  const std::string source = data_path("kimi-k2");
  quantize(source, path("whole/a.gguf"));
  quantize(source, path("split/a.gguf"), {.splits = {.most_bytes = 3'000'000}});
  for (const std::string name : {"1", "2", "3"}) {
    const std::string split = "/a-0000" + name + "-of-00003.gguf";
    write_file(path("whole" + split), read_file(path("split" + split)));
  }
  write_file(path("split/a.gguf"), read_file(path("whole/a.gguf")));
  const VerifyOptions options{.source = source};
  EXPECT_THAT(problems("split/a-00001-of-00003.gguf", {.checksums = true}), IsEmpty());
  EXPECT_THAT(problems("split/a.gguf", options), IsEmpty());
  EXPECT_THAT(problems("whole/a-00001-of-00003.gguf", options), IsEmpty());

  patch_file(path("split/a.gguf"), middle_of("split/a.gguf", "token_embd.weight"),
             std::string(400, '\0'));
  EXPECT_THAT(problems("split/a.gguf", options), ElementsAre("large_error token_embd.weight"));
  write_file(path("whole/a-00002-of-00003.gguf"), "junk");
  EXPECT_THAT(problems("whole/a-00001-of-00003.gguf", options), ElementsAre("malformed "));
}

TEST_F(FalsePass, RouterBiasesThatLostTheirDifferencesAreFound) {
  const auto shifted = [&](const std::string& name, float step) {
    edit_tensors(copy_of("kimi-k2", name), [&](RawTensors& tensors) {
      RawTensor& bias = tensors.at("model.layers.2.mlp.gate.e_score_correction_bias");
      for (size_t i = 0; i < bias.bytes.size(); i += 4) {
        store(reinterpret_cast<uint8_t*>(&bias.bytes[i]), 7 + step * static_cast<float>(i));
      }
    });
    return path(name);
  };
  quantize(shifted("flat", 0), path("a.gguf"));
  remove_path(path("a.gguf.kconv"));
  EXPECT_THAT(problems("a.gguf", {.source = shifted("source", 1e-4F)}),
              ElementsAre("large_error blk.2.exp_probs_b.bias"));
}

TEST_F(FalsePass, AFolderOfTemplatesIsAStray) {
  dequant(data_path("kimi-k2"), path("a"));
  write_file(path("a/additional_chat_templates/default.jinja"), "{{ messages }}");
  EXPECT_THAT(problems("a", {}), ElementsAre(HasSubstr("stray")));
}

TEST_F(FalsePass, AFewZerosInALowBitTensorAreFound) {
  const std::string source = data_path("kimi-k2");
  quantize(source, path("a.gguf"), {.types = {.mix = &mix_named("Q2_K")}});
  remove_path(path("a.gguf.kconv"));
  patch_file(path("a.gguf"), middle_of("a.gguf", "token_embd.weight"), std::string(400, '\0'));
  EXPECT_THAT(problems("a.gguf", {.source = source}), ElementsAre("large_error token_embd.weight"));
}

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
                  R"("temperature": 5, "was")");
  EXPECT_THAT(verdict("a", {.source = source}).warnings,
              ElementsAre(HasSubstr("general.sampling.temp")));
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

TEST_F(FalsePass, AnIndexersEpsilonMayOnlyBeAUsualOne) {
  const std::string key = "kimi-k31.attention.layer_norm_epsilon";
  const auto problems_with = [&](float epsilon) {
    GgufMetadata expected;
    expected.set_string("general.architecture", "kimi-k31");
    expected.set_f32(key, 1e-6F);
    GgufMetadata found = expected;
    found.set_f32(key, epsilon);
    Verdict verdict;
    compare_keys(found, expected, KeysOf::kGguf, Choices::kFree, verdict);
    return verdict.problems.size();
  };
  EXPECT_EQ(problems_with(1e-5F), 0);
  EXPECT_EQ(problems_with(1), 1);
}

TEST_F(FalsePass, EachOfRopesDivisorsIsJudgedByItself) {
  const std::string source = case_model("lora-beside-base");
  remove_path(source + "/adapter_config.json");
  remove_path(source + "/adapter_model.safetensors");
  quantize(source, path("own.gguf"));
  RawTensors tensors = gguf_tensors(path("own.gguf"));
  std::vector<float> divisors(32, 32);
  for (const auto& [name, first] : {std::pair{"source.gguf", 1.0F}, {"a.gguf", 1.2F}}) {
    divisors.front() = first;
    tensors["rope_freqs.weight"] = float_tensor(kF32, {divisors.size()}, divisors);
    write_gguf(path(name), gguf_keys(path("own.gguf")), tensors);
  }
  EXPECT_THAT(problems("a.gguf", {.source = path("source.gguf")}),
              ElementsAre("differs rope_freqs.weight"));
}

}  // namespace
}  // namespace kconv
