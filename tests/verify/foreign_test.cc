// Another tool's GGUF, compared with its source.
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

TEST_F(FalsePass, AFewZerosInALowBitTensorAreFound) {
  const std::string source = data_path("kimi-k2");
  quantize(source, path("a.gguf"), {.types = {.mix = &mix_named("Q2_K")}});
  remove_path(path("a.gguf.kconv"));
  patch_file(path("a.gguf"), middle_of("a.gguf", "token_embd.weight"), std::string(400, '\0'));
  EXPECT_THAT(problems("a.gguf", {.source = source}), ElementsAre("large_error token_embd.weight"));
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

// llama.cpp loads a DeepSeek's output.scale, and never applies it.
TEST_F(AnotherToolsGguf, FailsForAScaleThatLlamaCppDoesNotApply) {
  for (const char* name : {"output.scale", "blk.0.attn_output.scale"}) {
    tensors_[name] = float_tensor(kF32, {1}, std::array{1.0F});
  }
  write_gguf(path("a.gguf"), keys_, tensors_);
  EXPECT_THAT(problems("a.gguf", {.source = source_}), ElementsAre("differs output.scale"));
}

TEST_F(AnotherToolsGguf, FailsWithoutAKeyThatLlamaCppHasNoDefaultFor) {
  remove(keys_, "deepseek2.attention.q_lora_rank");
  EXPECT_TRUE(load_faults(keys_).contains("deepseek2.attention.q_lora_rank"));
  keys_.set_u32("deepseek2.block_count", 27);
  EXPECT_THAT(load_faults(keys_), IsEmpty());
}

TEST_F(AnotherToolsGguf, FailsForASplitsCountInAnotherType) {
  EXPECT_THAT(bad_keys([](GgufMetadata& keys) { keys.set_u32("split.count", 1); }),
              ElementsAre("split.count"));
}

TEST_F(AnotherToolsGguf, NeedsAFlagForEachListedTensor) {
  keys_.set_strings("general.tensor_extra.name", std::vector<std::string>{"output.weight"});
  EXPECT_THAT(bad_keys([](GgufMetadata&) {}), ElementsAre("general.tensor_extra.prec_a4"));
}

TEST_F(FalsePass, FlagsThatKeepInputsWideAreCompared) {
  quantize(data_path("kimi-k3"), path("own.gguf"));
  GgufMetadata keys = gguf_keys(path("own.gguf"));
  keys.set_strings("general.tensor_extra.name",
                   std::vector<std::string>{"blk.1.ffn_up_exps.weight"});
  for (const bool is_narrow : {false, true}) {
    keys.set_bools("general.tensor_extra.prec_a4", {is_narrow});
    write_gguf(path(is_narrow ? "a.gguf" : "source.gguf"), keys, gguf_tensors(path("own.gguf")));
  }
  EXPECT_THAT(verdict("a.gguf", {.source = path("source.gguf")}).warnings,
              ElementsAre(HasSubstr("prec_a4")));
}

TEST_F(FalsePass, AConvolutionKeepsItsInnerSizeOfOne) {
  quantize(data_path("kimi-k3"), path("own.gguf"));
  RawTensors tensors = gguf_tensors(path("own.gguf"));
  std::erase(tensors.at("blk.0.ssm_conv1d_q.weight").shape, 1);
  write_gguf(path("a.gguf"), gguf_keys(path("own.gguf")), tensors);
  EXPECT_THAT(problems("a.gguf", {.source = data_path("kimi-k3")}),
              ElementsAre("differs blk.0.ssm_conv1d_q.weight"));
}

}  // namespace
}  // namespace kconv
