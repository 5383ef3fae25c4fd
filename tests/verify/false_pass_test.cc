// What verify must not call ok, and the healthy files next to it that it must.
#include <regex>

#include "convert/stages/compress.h"
#include "tests/support/commands.h"
#include "tests/support/downloads.h"
#include "tests/support/ggufs.h"
#include "tests/support/stores.h"
#include "verify/keys.h"
#include "verify/verify.h"

namespace kconv {
namespace {

class FalsePass : public StoreTest {
 protected:
  // A writable copy of the one model of a case in tests/data/checkpoints.
  std::string case_model(const std::string& name) const {
    for (const std::string& file : list_tree(data_path("checkpoints/" + name))) {
      const size_t slash = file.find('/');
      if (slash == std::string::npos) continue;
      return copy_of("checkpoints/" + name + "/" + file.substr(0, slash), name);
    }
    return "";
  }

  Verdict verdict(const std::string& name, const VerifyOptions& options) const {
    return verify_artifact(system_files(), path(name), options);
  }
  // Each as its kind, and its key or tensor.
  std::vector<std::string> problems(const std::string& name, const VerifyOptions& options) const {
    std::vector<std::string> found;
    for (const Problem& problem : verdict(name, options).problems) {
      found.push_back(fmt::format("{} {}{}", name_of(problem.kind), problem.key, problem.tensor));
    }
    return found;
  }

  uint64_t middle_of(const std::string& gguf, std::string_view name) const {
    const GgufModel model = read_gguf(system_files(), path(gguf));
    const Extent& data = std::ranges::find(model.tensors, name, &GgufTensor::name)->data;
    return data.offset_bytes + data.size_bytes / 2;
  }
};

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
  for (const char* key : {"deepseek2.rope.freq_base", "deepseek2.expert_weights_norm",
                          "deepseek2.expert_gating_func", "tokenizer.ggml.pre"}) {
    EXPECT_THAT(bad_keys([&](GgufMetadata& keys) { remove(keys, key); }), ElementsAre(key));
  }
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
    keys.set_u64("deepseek2.block_count", keys.count("deepseek2.block_count"));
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

// With "rstrip", the tokenizers library drops the spaces that follow the token.
TEST_F(ASavedAgainCheckpoint, FailsWithoutARuleOfItsTokenizer) {
  const std::string source = case_model("yarn-context");
  save_again(source, [](const std::string& name) { return name; });
  const std::string tokenizer = source + "/tokenizer.json";
  write_file(tokenizer, std::regex_replace(read_file(tokenizer), std::regex(R"("rstrip": ?false)"),
                                           R"("rstrip": true)"));
  EXPECT_THAT(problems("a", {.source = source}), ElementsAre("differs kconv.tokenizer.rstrip_ids"));
}

TEST_F(FalsePass, ADamagedDownloadIsNamedAndMendsNothing) {
  const std::string source = copy_of("kimi-k2");
  quantize(source, path("a.gguf"));
  const std::string whole = read_file(path("a.gguf"));
  write_file(path("b.gguf"), whole);
  write_download_records(source);
  patch_tensor(source, "model.layers.1.mlp.experts.3.up_proj.weight_packed", "damage");
  const auto names_shard = testing::Field(
      &Problem::message, AllOf(HasSubstr("safetensors: "), HasSubstr("was published with")));
  for (const char* name : {"a.gguf", "b.gguf"}) {
    const Verdict found = verdict(name, {.source = source});
    EXPECT_THAT(found.problems, ElementsAre(names_shard)) << name;
    EXPECT_THAT(found.download_command, HasSubstr(".safetensors --revision"));
  }
  EXPECT_THAT(verdict("a.gguf", {.checksums = true, .source = source, .sample = 1}).problems,
              ElementsAre(names_shard));
  EXPECT_THAT(verdict("a.gguf", {.source = source, .repairs = true, .force = true}).problems,
              ElementsAre(names_shard));
  EXPECT_TRUE(read_file(path("a.gguf")) == whole);

  remove_path(path("a.gguf"));
  EXPECT_THAT(verdict("a.gguf", {.source = source, .repairs = true, .force = true}).repaired,
              IsEmpty());
  EXPECT_FALSE(exists(path("a.gguf")));
}

TEST_F(FalsePass, AShardWithNoRecordIsNotOk) {
  const std::string sharded = copy_of("kimi-k2", "sharded");
  const std::string single = case_model("eos-list");
  for (const std::string& folder : {sharded, single}) write_download_records(folder);
  remove_path(sharded + "/.cache/huggingface/download/model-00002-of-000003.safetensors.metadata");
  remove_path(single + "/.cache/huggingface/download/model.safetensors.metadata");
  EXPECT_THAT(problems("sharded", {.checksums = true}), ElementsAre("unchecked "));
  EXPECT_THAT(problems("eos-list", {.checksums = true}), ElementsAre("unchecked "));
}

TEST_F(FalsePass, ADownloadThatLacksItsTokenizerIsNotPlainOk) {
  const std::string source = case_model("eos-list");
  write_download_records(source);
  remove_path(source + "/tokenizer.json");
  EXPECT_THAT(verdict("eos-list", {.checksums = true}).warnings,
              ElementsAre(HasSubstr("hf download OWNER/MODEL tokenizer.json")));
}

// Clients that leave no list of the repository's files record only those that have arrived.
TEST_F(FalsePass, ADownloadThatWasStoppedIsNotOk) {
  const auto arrive = [&](const std::string& name) {
    write_file(path("d/" + name), read_file(data_path("kimi-k2/" + name)));
    remove_path(path("d/.cache"));
    write_download_records(path("d"));
    return verdict("d", {.checksums = true});
  };
  EXPECT_EQ(arrive("config.json").problems.size(), 1);
  EXPECT_THAT(arrive("model-00001-of-000003.safetensors").download_command,
              HasSubstr("MODEL model.safetensors.index.json --revision"));

  quantize(data_path("kimi-k2"), path("g/Q4/a.gguf"), {.splits = {.most_bytes = 3'000'000}});
  remove_path(path("g/Q4/a.gguf.kconv"));
  write_download_records(path("g"));
  EXPECT_THAT(problems("g", {.checksums = true}), IsEmpty());
  remove_path(path("g/Q4/a-00002-of-00003.gguf"));
  for (const std::string name : {"g", "g/Q4"}) {
    EXPECT_THAT(verdict(name, {.checksums = true}).download_command,
                HasSubstr("MODEL Q4/a-00002-of-00003.gguf --revision"));
  }
}

TEST_F(FalsePass, ShardsOfAnyNumberingNeedTheirIndex) {
  for (const std::string name :
       {"model-1-of-3.safetensors", "model.safetensors-00001-of-00003.safetensors",
        "output-00001-of-00003.safetensors", "layers-0.safetensors", "model-00001.safetensors",
        "pytorch_model-00001-of-00003.bin"}) {
    write_file(path(name + "/config.json"), "{}");
    write_file(path(name + "/" + name), "weights");
    write_download_records(path(name));
    EXPECT_THAT(verdict(name, {.checksums = true}).download_command, HasSubstr("index.json"));
  }
}

// The names are those that transformers gives a variant.
TEST_F(FalsePass, AnyIndexNeedsAllOfItsShardsOrNone) {
  const auto index_of = [](const std::string& stem, const std::string& ending) {
    return fmt::format(
        R"({{"weight_map": {{"a": "{0}-00001-of-00002{1}", "b": "{0}-00002-of-00002{1}"}}}})", stem,
        ending);
  };
  write_file(path("d/config.json"), "{}");
  write_file(path("d/pytorch_model.bin.index.json"), index_of("pytorch_model", ".bin"));
  write_file(path("d/model.safetensors.index.fp16.json"), index_of("model.fp16", ".safetensors"));
  write_file(path("d/model.fp16-00001-of-00002.safetensors"), "first");
  write_file(path("d/model.fp16-00002-of-00002.safetensors"), "second");
  write_download_records(path("d"));
  EXPECT_THAT(problems("d", {.checksums = true}), IsEmpty());
  remove_path(path("d/model.fp16-00002-of-00002.safetensors"));
  EXPECT_THAT(verdict("d", {.checksums = true}).download_command,
              HasSubstr("MODEL model.fp16-00002-of-00002.safetensors --revision"));
}

TEST_F(FalsePass, AnotherSetsIndexDoesNotStandInForTheModels) {
  write_file(path("d/consolidated.safetensors.index.json"),
             R"({"weight_map": {"a": "consolidated-00001-of-00001.safetensors"}})");
  write_file(path("d/consolidated-00001-of-00001.safetensors"), "whole");
  write_file(path("d/model-00001-of-00002.safetensors"), "first");
  write_download_records(path("d"));
  EXPECT_THAT(verdict("d", {.checksums = true}).download_command,
              HasSubstr("MODEL model.safetensors.index.json --revision"));
}

TEST_F(FalsePass, ShardsThatWerePublishedWithNoIndexNeedOnlyEachOther) {
  const std::string commit(40, 'a');
  const std::string first = "output-00001-of-00002.safetensors";
  const std::string second = "output-00002-of-00002.safetensors";
  for (const std::string& name : {first, second}) write_file(path("d/" + name), "weights");
  const std::string snapshot = add_to_cache(path("d"), path("hub"), "org--name", commit);
  write_file(fmt::format("{}/../../trees/{}.json", snapshot, commit),
             fmt::format(R"({{"files": {{"{0}": {{"lfs_sha256": "{2}", "lfs_size": 7}},
                                         "{1}": {{"lfs_sha256": "{2}", "lfs_size": 7}}}}}})",
                         first, second, sha256(bytes_of(std::string("weights")))));
  const std::string name = "hub/models--org--name/snapshots/" + commit;
  EXPECT_THAT(problems(name, {.checksums = true}), IsEmpty());
  remove_path(snapshot + "/" + second);
  EXPECT_THAT(verdict(name, {.checksums = true}).download_command, HasSubstr(second));
}

// The names are those that huggingface_hub gives a file while it arrives.
TEST_F(FalsePass, APartOfAFileShowsThatADownloadStopped) {
  const std::string commit(40, 'a');
  const std::string part = sha256(bytes_of(std::string("model"))) + ".incomplete";
  write_file(path("d/config.json"), "{}");
  write_file(path("d/consolidated.safetensors"), "weights");
  add_to_cache(path("d"), path("hub"), "org--name", commit);
  write_download_records(path("d"));
  write_file(path("hub/models--org--name/blobs/" + part), "mo");
  write_file(path("d/.cache/huggingface/download/xGOKKLRSlIhH692hSVvI1-gpoa8=." + part), "mo");
  const std::string snapshot = "hub/models--org--name/snapshots/" + commit;
  for (const std::string& name : {std::string("d"), snapshot}) {
    EXPECT_THAT(problems(name, {.checksums = true}), ElementsAre("unfinished "));
  }
  for (const auto& [text, warnings] : {std::pair("another", 1U), {"model", 0U}}) {
    write_file(path("rest/model.safetensors"), text);
    remove_path(path(snapshot + "/model.safetensors"));
    add_to_cache(path("rest"), path("hub"), "org--name", commit);
    const Verdict result = verdict(snapshot, {.checksums = true});
    EXPECT_THAT(result.problems, IsEmpty());
    EXPECT_EQ(result.warnings.size(), warnings);
  }
}

// huggingface_hub lists the new revision first, and then replaces one file and record at a time.
TEST_F(FalsePass, AnUpdateThatWasStoppedIsNotOk) {
  const std::string records = path("d/.cache/huggingface");
  const std::array<std::string, 2> shards{"m-00001-of-00002.gguf", "m-00002-of-00002.gguf"};
  const auto publish = [&](char commit, const std::string& first, const std::string& second) {
    write_file(
        fmt::format("{}/trees/{}.json", records, std::string(40, commit)),
        fmt::format(R"({{"files": {{"{}": {{"lfs_sha256": "{}", "lfs_size": 3}},
                                           "{}": {{"lfs_sha256": "{}", "lfs_size": 3}}}}}})",
                    shards[0], sha256(bytes_of(first)), shards[1], sha256(bytes_of(second))));
  };
  const auto fetch = [&](char commit, const std::string& name, const std::string& text) {
    write_file(path("d/" + name), text);
    write_file(
        fmt::format("{}/download/{}.metadata", records, name),
        fmt::format("{}\n{}\n{}\n", std::string(40, commit), sha256(bytes_of(text)), commit));
  };
  const auto expect = [&](size_t problem_count, size_t warning_count) {
    const Verdict result = verdict("d", {.checksums = true});
    EXPECT_EQ(result.problems.size(), problem_count);
    EXPECT_EQ(result.warnings.size(), warning_count);
  };
  publish('1', "old", "old");
  for (const std::string& name : shards) fetch('1', name, "old");
  expect(0, 0);
  publish('2', "new", "new");
  fetch('2', "README.md", "text");
  expect(0, 1);
  fetch('2', shards[0], "new");
  expect(1, 0);
  EXPECT_THAT(verdict("d", {.checksums = true}).download_command,
              HasSubstr("MODEL " + shards[1] + " --revision 2222"));
  // One revision has both.
  publish('2', "new", "old");
  expect(0, 0);
  // An older client leaves nothing to tell by.
  for (const char commit : {'1', '2'}) {
    remove_path(fmt::format("{}/trees/{}.json", records, std::string(40, commit)));
  }
  expect(0, 1);
}

TEST_F(FalsePass, AGgufNeedsNoOtherFileOfItsRepository) {
  const std::string folder = case_model("eos-list");
  quantize(folder, path("a.gguf"));
  write_file(folder + "/Q8/a.gguf", read_file(path("a.gguf")));
  write_download_records(folder);
  remove_path(folder + "/config.json");
  EXPECT_THAT(problems("eos-list", {.checksums = true}), ElementsAre("missing "));
  for (const char* name : {"/model.safetensors", "/tokenizer.json"}) remove_path(folder + name);
  EXPECT_THAT(problems("eos-list", {.checksums = true}), IsEmpty());
  EXPECT_THAT(verdict("eos-list", {.checksums = true}).warnings, IsEmpty());
}

TEST_F(FalsePass, ADownloadThatLacksItsVocabularyOrAdapterIsNotPlainOk) {
  for (const auto& [folder, name] :
       {std::pair(copy_of("kimi-k3"), "tiktoken.model"),
        {case_model("lora-beside-base"), "adapter_model.safetensors"}}) {
    write_download_records(folder);
    remove_path(folder + "/" + name);
    EXPECT_THAT(verify_artifact(system_files(), folder, {.checksums = true}).warnings,
                ElementsAre(HasSubstr(name)));
  }
}

TEST_F(FalsePass, ZerosInTheSourceAreRepeated) {
  const std::string source = case_model("eos-list");
  const std::string name = "model.layers.0.mlp.up_proj.weight";
  patch_tensor(source, name, std::string(read_tensors(source).at(name).bytes.size(), '\0'));
  quantize(source, path("a.gguf"));
  for (const VerifyOptions& options : {VerifyOptions{.checksums = true}, {.source = source}}) {
    EXPECT_THAT(verdict("a.gguf", options).warnings, ElementsAre(HasSubstr(name)));
  }
  remove_path(path("a.gguf.kconv"));
  EXPECT_THAT(problems("a.gguf", {.source = source}), IsEmpty());
}

TEST_F(FalsePass, AStoresPartsWithoutManifestsAreCheckedOrNamed) {
  extract_experts(k31(), {.placement = {{path("s/experts")}}});
  write_spine(k31(), path("s/k31-spine.gguf"), {"experts"});
  remove_path(path("s/k31-spine.gguf.kconv"));
  EXPECT_THAT(problems("s", {}), ElementsAre("missing "));

  extract(k31(), path("whole"));
  for (const std::string name : {"/k31-indexer.bin", "/k31-indexer.json"}) {
    write_file(path("s" + name), read_file(path("whole" + name)));
  }
  EXPECT_THAT(problems("s", {.checksums = true}), ElementsAre("unchecked "));
  patch_file(path("s/k31-indexer.bin"), 5'000, "damage");
  EXPECT_THAT(problems("s", {.checksums = true}), ElementsAre("unchecked ", "bad_checksum "));

  // Only the source says that this spine needs an indexer.
  move_path(path("s/k31-spine.gguf"), path("s/spine.gguf"));
  remove_path(path("s/k31-indexer.bin"));
  EXPECT_THAT(problems("s", {.source = k31(), .sample = 1}), ElementsAre("missing "));
}

TEST_F(FalsePass, APartOfASpineIsNotPlainOk) {
  extract_experts(k3_, {.placement = {{path("s/experts")}}});
  write_spine(k3_, path("s/spine.gguf"), {.primary_folder = "experts", .layers = 2});
  EXPECT_THAT(verdict("s", {.checksums = true}).warnings, ElementsAre(HasSubstr("only part of")));
}

using VerdictLine = CommandTest<FalsePass>;

TEST_F(VerdictLine, IsNotPlainOkAfterAPartialCheck) {
  quantize(case_model("eos-list"), path("a.gguf"));
  for (const std::string flags : {"", " --source eos-list --sample 2"}) {
    EXPECT_THAT(succeeds("kconv verify a.gguf" + flags).out, HasSubstr("ok as far as checked"));
    EXPECT_EQ(succeeds("kconv verify a.gguf --json" + flags).json()["complete"].boolean(), false);
  }
  EXPECT_THAT(succeeds("kconv verify a.gguf --source eos-list").out, HasSubstr("a.gguf: ok, "));
}

TEST_F(VerdictLine, CompareSaysThatItDidNotJudgeAnIndexer) {
  // Its top-k is 8.
  const std::string line =
      fmt::format("krun compare --json --max-kl 0 --chunks 1 -m {0} --base {0} -c ", k31());
  EXPECT_EQ(succeeds(line + "8").json()["unjudged_indexer"].boolean(), true);
  EXPECT_EQ(succeeds(line + "10").json()["unjudged_indexer"].boolean(), false);
}

TEST_F(VerdictLine, ASavedBaseKnowsThatItsIndexerHadNoEffect) {
  succeeds(fmt::format("krun perplexity -m {} --chunks 1 -c 8 --save-base base", k31()));
  const std::string line = "krun compare --json --max-kl 1 --base base -m " + k3_;
  EXPECT_EQ(succeeds(line).json()["unjudged_indexer"].boolean(), true);
}

TEST_F(VerdictLine, CompareNamesWhatDiffersBeyondItsChunks) {
  const std::string plain = case_model("dynamic-rope");
  const auto edited = [&](const std::string& name, std::string_view from, std::string_view to) {
    replace_in_file(copy_of("checkpoints/dynamic-rope/Willow-River-Mini", name) + "/config.json",
                    from, to);
  };
  edited("window", R"("llama")", R"("mistral", "sliding_window": 15)");
  replace_in_file(path("window/config.json"), "Llama", "Mistral");
  edited(
      "rope", R"("dynamic")",
      R"("llama3", "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 256)");
  const auto verdict_of = [&](const std::string& model, const std::string& rest) {
    const Json report =
        succeeds(
            fmt::format("krun compare --json --max-kl 99 --chunks 1 -m {} --base {}", model, rest))
            .json();
    std::string text = report["verdict"].text();
    for (const Json& name : report["unjudged_settings"].items()) text += ": " + name.text();
    return text;
  };
  // The last position that is scored sees 15 tokens in a chunk of 16.
  EXPECT_EQ(verdict_of(plain, "window -c 16 --save-base w"), "partly_judged: sliding window");
  EXPECT_EQ(verdict_of(plain, "w"), "partly_judged: sliding window");
  EXPECT_EQ(verdict_of(plain, "window -c 17"), "passed");
  EXPECT_EQ(verdict_of("window", "w"), "passed");

  succeeds("krun perplexity -m rope --chunks 1 -c 16 --save-base r");
  quantize(path("rope"), path("rope.gguf"));
  EXPECT_EQ(verdict_of(plain, "r"), "partly_judged: RoPE");
  EXPECT_EQ(verdict_of("rope.gguf", "r"), "passed");
  EXPECT_EQ(verdict_of(plain, "rope -c 512"), "passed");
}

// With this vocabulary, Qwen2's pattern cuts English as Kimi's does.
TEST_F(VerdictLine, CompareFailsAPreTokenizerThatDiffersOnlyBeyondEnglish) {
  const std::string source = data_path("scribe");
  succeeds("kconv quantize " + source + " other.gguf --type Q8_0 --pre-tokenizer qwen2");
  succeeds("krun perplexity --chunks 1 -c 8 --save-base saved -m " + source);
  for (const std::string& base : {source, path("saved")}) {
    const Outcome result =
        typed("krun compare -m other.gguf --chunks 1 -c 8 --max-kl 99 --base " + base);
    EXPECT_EQ(result.status, 1);
    EXPECT_THAT(result.err, HasSubstr("its vocabulary is not that of"));
  }
}

using EarlierRelease = FalsePass;

TEST_F(EarlierRelease, ASpineKeepsItsQ8_0WhereTodaysRepacks) {
  const std::string source = copy_of("kimi-k2");
  pack_shared_expert(source);
  const auto type_in = [&](const std::string& store) {
    const GgufModel spine = read_gguf(system_files(), path(store + "/spine.gguf"));
    return std::ranges::find(spine.tensors, "blk.1.ffn_up_shexp.weight", &GgufTensor::name)
        ->codec->name;
  };
  extract(source, path("new"));
  EXPECT_EQ(type_in("new"), "Q4_0");
  EXPECT_THAT(problems("new", {.source = source}), IsEmpty());

  write_spine(source, path("old/spine.gguf"),
              {.primary_folder = path("new/experts"), .repacks = false});
  EXPECT_EQ(type_in("old"), "Q8_0");
  EXPECT_THAT(problems("old/spine.gguf", {.source = source}), IsEmpty());
  for (const bool force : {false, true}) {
    SpineOptions options;
    keep_earlier_types(system_files(), path("old/spine.gguf.kconv"), force, options);
    EXPECT_EQ(options.repacks, force);
  }
}

void encode_q4_0_otherwise(const Rows& rows, MutableBytes blocks) {
  kQ4_0.encoder(rows, blocks);
  blocks[2] ^= 1;
}

TEST_F(EarlierRelease, PassesAndIsRepairedAfterAnEncoderHasChanged) {
  const std::string source = case_model("eos-list");
  Codec earlier = kQ4_0;
  earlier.encoder = encode_q4_0_otherwise;
  --earlier.revision;
  const Checkpoint checkpoint(system_files(), source);
  Plan plan =
      plan_quantize(Weights(checkpoint), path("a.gguf"), {.types = {.mix = &mix_named("Q4_0")}});
  for (Section& section : plan.sections) {
    if (*section.codec == kQ4_0) section.codec = &earlier;
  }
  run_job(system_files(), plan, {});
  EXPECT_THAT(problems("a.gguf", {.source = source}), IsEmpty());

  patch_file(path("a.gguf"), middle_of("a.gguf", "blk.0.ffn_up.weight"), "damage");
  EXPECT_THAT(problems("a.gguf", {.source = source}), ElementsAre("differs blk.0.ffn_up.weight"));
  EXPECT_EQ(verdict("a.gguf", {.source = source, .repairs = true}).repaired.size(), 1);
  EXPECT_THAT(problems("a.gguf", {.checksums = true}), IsEmpty());
  EXPECT_THAT(problems("a.gguf", {.source = source}), IsEmpty());

  patch_tensor(source, "model.layers.0.mlp.down_proj.weight", "\1");
  EXPECT_THAT(problems("a.gguf", {.source = source}),
              ElementsAre("other_source blk.0.ffn_down.weight"));
}

TEST_F(EarlierRelease, PassesAndIsRepairedWithOtherKeysAndTypes) {
  copy_of("stored/release-v1", "old");
  for (const auto& [name, model, tensor] :
       {std::tuple("old/ends.gguf", "eos-list", "blk.0.ffn_up.weight"),
        {"old/experts.gguf", "int4-experts-in-mixes", "blk.0.ffn_up_exps.weight"}}) {
    SCOPED_TRACE(name);
    const std::string source = case_model(model);
    const std::string whole = read_file(path(name));
    EXPECT_THAT(problems(name, {.source = source}), IsEmpty());
    patch_file(path(name), middle_of(name, tensor), "damage");
    EXPECT_THAT(problems(name, {.source = source}), ElementsAre(std::string("differs ") + tensor));
    truncate_file(path(name), whole.size() - 100);
    EXPECT_THAT(problems(name, {.source = source, .repairs = true}), IsEmpty());
    EXPECT_TRUE(read_file(path(name)) == whole);

    patch_file(path(name), whole.find("general.name") + 24, "?");
    EXPECT_THAT(problems(name, {.source = source}), Not(IsEmpty()));
    write_file(path(name), whole);
    replace_in_file(source + "/config.json", "\"rms_norm_eps\"", "\"rms_norm_eps\": 0.5, \"was\"");
    EXPECT_THAT(problems(name, {.source = source}), ElementsAre(HasSubstr("rms_epsilon")));
  }
}

// The tokenizers library finds only one of the two in "x y". llama.cpp's converter also writes it
// so.
TEST_F(EarlierRelease, FailsWithASpaceForAnAddedTokensMark) {
  const auto keys_with = [](const std::string& added) {
    GgufMetadata keys;
    keys.set_strings("tokenizer.ggml.tokens", std::vector<std::string>{"x", added});
    keys.set_i32s("tokenizer.ggml.token_type", std::array{1, 4});
    return keys;
  };
  Verdict earlier;
  compare_keys(keys_with("x y"), keys_with("x▁y"), KeysOf::kGguf, Choices::kKept, earlier);
  EXPECT_THAT(earlier.problems,
              ElementsAre(testing::Field(&Problem::key, "tokenizer.ggml.tokens")));
  Verdict foreign;
  compare_keys(keys_with("x y"), keys_with("x▁y"), KeysOf::kGguf, Choices::kFree, foreign);
  EXPECT_THAT(foreign.problems, IsEmpty());
  EXPECT_THAT(foreign.warnings, ElementsAre(HasSubstr("tokenizer.ggml.tokens")));
}

// compressed-tensors' target "Linear" does not match an embedding.
TEST_F(EarlierRelease, FailsWhereNoGroupNamesAnInt8Embedding) {
  const std::string source = path("source");
  write_file(source + "/config.json", R"({"model_type": "olmo2"})");
  write_tensors(source + "/model.safetensors",
                {{"model.embed_tokens.weight", noise_tensor({9, 64})},
                 {"model.layers.0.mlp.up_proj.weight", noise_tensor({5, 64})}});
  const Checkpoint checkpoint(system_files(), source);
  const GroupType type{8, 32};
  run_job(system_files(),
          plan_compress(Weights(checkpoint), path("a"),
                        {.type = type, .embedding_type = type, .names_embeddings = false}),
          {});
  EXPECT_THAT(verdict("a", {.source = source}).problems,
              ElementsAre(testing::Field(&Problem::key, "quantization_config")));
}

TEST_F(EarlierRelease, FailsWhereItMisreadTheSource) {
  copy_of("stored/release-v1", "old");
  for (const auto& [name, model] :
       {std::pair("old/lora.gguf", "lora-beside-base"), {"old/gptq.gguf", "gptq-v2-labelled-v1"}}) {
    const std::string whole = read_file(path(name));
    EXPECT_THAT(problems(name, {.checksums = true}), IsEmpty());
    EXPECT_THAT(problems(name, {.source = case_model(model), .repairs = true, .force = true}),
                testing::Contains(HasSubstr("other_source blk.0.")))
        << name;
    EXPECT_TRUE(read_file(path(name)) == whole);
  }
}

}  // namespace
}  // namespace kconv
