// Folders as saving and downloading leave them.
#include "formats/vocabulary/jinja_blocks.h"
#include "formats/vocabulary/vocabulary.h"
#include "tests/support/commands.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

using CheckpointFolders = CommandTest<>;

TEST_F(CheckpointFolders, ASingleFileBesideAnIndexMustAgreeWithIt) {
  RawTensors tensors{{"x", noise_tensor({3, 400'000})}};
  write_tensors(path("m/shard.safetensors"), tensors);
  write_file(path("m/model.safetensors.index.json"),
             R"({"weight_map": {"x": "shard.safetensors"}})");
  write_tensors(path("m/model.safetensors"), tensors);
  succeeds("kconv inspect m");
  tensors.at("x").bytes.end()[-2] ^= 1;
  write_tensors(path("m/model.safetensors"), tensors);
  expect_refusal("kconv dequant m out", 3,
                 "model.safetensors: differs in tensor \"x\" from the shards of "
                 "model.safetensors.index.json");
  succeeds("kconv inspect m/model.safetensors.index.json");
  remove_path(path("m/shard.safetensors"));
  succeeds("kconv inspect m");
}

TEST_F(CheckpointFolders, ASingleFileMayBeOneOfTheShardsOfItsIndex) {
  const RawTensor one = noise_tensor({1});
  write_tensors(path("m/model.safetensors"), {{"x", one}});
  write_tensors(path("m/model_mtp.safetensors"), {{"mtp.x", one}});
  write_file(path("m/model.safetensors.index.json"),
             R"({"weight_map": {"x": "model.safetensors", "mtp.x": "model_mtp.safetensors"}})");
  succeeds("kconv dequant m both");
  EXPECT_TRUE(read_tensors(path("both")) == (RawTensors{{"x", one}, {"mtp.x", one}}));
  remove_path(path("m/model_mtp.safetensors"));
  succeeds("kconv dequant m single");
  EXPECT_TRUE(read_tensors(path("single")) == (RawTensors{{"x", one}}));
}

TEST_F(CheckpointFolders, AnIndexOnlyChoosesTheShards) {
  const RawTensor one = noise_tensor({1});
  write_tensors(path("m/a.safetensors"), {{"x", one}, {"unlisted", one}});
  write_tensors(path("m/b.safetensors"), {{"y", one}});
  write_file(path("m/model.safetensors.index.json"),
             R"({"weight_map": {"y": "a.safetensors", "x": "b.safetensors"}})");
  succeeds("kconv dequant m out");
  EXPECT_TRUE(read_tensors(path("out")) == (RawTensors{{"x", one}, {"y", one}, {"unlisted", one}}));
}

TEST_F(CheckpointFolders, OneShardIsNotWrittenAsIfItWereTheModel) {
  write_file(path("config.json"), "{}");
  write_tensors(path("model-00001-of-00002.safetensors"), {{"x", noise_tensor({1})}});
  expect_refusal("kconv dequant model-00001-of-00002.safetensors out", 3, "one shard of several");
  succeeds("kconv inspect model-00001-of-00002.safetensors");
}

TEST_F(CheckpointFolders, AnotherModelsSettingsDoNotStayInTheOutput) {
  const std::string line = "kconv dequant " + data_path("kimi-k2") + " ";
  for (const std::string name : {"special_tokens_map.json", "additional_chat_templates/a.jinja"}) {
    remove_path(path("a"));
    remove_path(path("a.kconv"));
    write_file(path("a/" + name), "{}");
    write_file(path("a/notes.json"), "{}");
    expect_refusal(line + "a", 2, name + ": already exists; add --force to remove it");
    succeeds(line + "a --force");
    EXPECT_FALSE(exists(path("a/" + name)));
    EXPECT_TRUE(exists(path("a/notes.json")));
  }
  write_file(path("a/special_tokens_map.json"), "{}");
  succeeds(line + "a");
  EXPECT_TRUE(exists(path("a/special_tokens_map.json")));

  write_file(path("b/adapter_model.safetensors"), "trained");
  expect_refusal(line + "b --force", 2, "adapter_model.safetensors: would be applied");
  write_file(path("c/adapter_model.bin"), "trained");
  expect_refusal(line + "c --force", 2, "adapter_model.bin: would be applied");
}

TEST_F(CheckpointFolders, AResumeRemovesWhatTheUnbrokenRunWould) {
  const std::string source = data_path("kimi-k2");
  const std::string line = "kconv dequant " + source + " a";
  for (const bool is_own_output : {false, true}) {
    write_file(path("a/special_tokens_map.json"), "{}");
    const Outcome stopped =
        Process({"kconv", "dequant", source, path("a"), "--force"}, "ulimit -f 100 && trap '' XFSZ")
            .wait();
    ASSERT_EQ(stopped.status, 4) << stopped.err;
    succeeds(line);
    EXPECT_EQ(exists(path("a/special_tokens_map.json")), is_own_output);
  }
}

TEST_F(CheckpointFolders, ASettingsFileThatIsCutShortIsNotCopied) {
  const std::string file = copy_of("kimi-k2", "k2") + "/tokenizer_config.json";
  const std::string whole = read_file(file);
  for (const size_t size : {size_t{0}, size_t{100}, whole.find('}') + 1}) {
    write_file(file, whole.substr(0, size));
    expect_refusal("kconv dequant k2 a", 3, "tokenizer_config.json");
  }
  write_file(file, whole);
  write_file(path("k2/chat_template.jinja"), std::string(64, '\0'));
  expect_refusal("kconv dequant k2 a", 3, "chat_template.jinja");
  write_file(path("k2/chat_template.jinja"), "");
  expect_refusal("kconv dequant k2 a", 3, "chat_template.jinja: is cut short");
  expect_refusal("kconv quantize k2 a.gguf", 3, "chat_template.jinja: is cut short");
}

// Jinja 3.1 parses each of these, and none that is cut as below.
TEST_F(CheckpointFolders, ATemplateThatEndsInsideATagOrABlockIsCutShort) {
  for (const std::string whole :
       {R"({%- for m in messages -%}{{ m.content }}{%- endfor -%})",
        R"({% if a == '%}{% endif %}' %}{% set b = 1 %}{% endif %})",
        R"({{ {'a': {'b': "\"}}"}} | tojson }})", R"({# {% if #})",
        R"({% raw %}{{ {% if a %}{% endraw %})", R"({% set a | indent(width=2) %}b{% endset %})",
        R"({% macro f(a=1) %}{"a": 1}{% endmacro %})"}) {
    for (size_t size = 2; size < whole.size(); ++size) {
      EXPECT_TRUE(ends_unclosed(whole.substr(0, size))) << whole.substr(0, size);
    }
    EXPECT_FALSE(ends_unclosed(whole)) << whole;
  }
  copy_of("kimi-k2", "k2");
  write_file(path("k2/chat_template.jinja"), "{% for m in messages %}{{ m.content }}");
  expect_refusal("kconv dequant k2 a", 3, "chat_template.jinja: is cut short");
  expect_refusal("kconv quantize k2 a.gguf --consume-source", 3, "jinja: is cut short");
}

TEST_F(CheckpointFolders, RanksThatAreCutShortAreNotCopied) {
  const std::string ranks = copy_of("scribe", "s") + "/tiktoken.model";
  const std::string whole = read_file(ranks);
  for (const size_t size : {size_t{0}, whole.rfind('\n', whole.size() - 2) + 1, whole.size() - 2}) {
    write_file(ranks, whole.substr(0, size));
    expect_refusal("kconv dequant s a", 3, "tiktoken.model: is cut short");
    expect_refusal("kconv quantize s a --type int8-g32", 3, "tiktoken.model: is cut short");
  }
}

TEST_F(CheckpointFolders, ATokenizerThatNoGgufHoldsIsCopiedIfItIsWhole) {
  write_file(path("m/config.json"), "{}");
  write_tensors(path("m/model.safetensors"), {{"x", noise_tensor({1})}});
  write_file(path("m/tokenizer_config.json"), R"({"split_special_tokens": true})");
  write_file(path("m/vocab.json"), R"({"Ġ": 0, "a": 1, "Ġa": 2, "Ġaa": 3, "madeupword0": 4})");
  // A unigram model of one piece.
  const std::string pieces = "\n\3\n\1a\x12\2\x18\1\x1A\2\x18\1";
  for (const auto& [name, whole] : std::map<std::string, std::string>{
           {"merges.txt", "#version: 0.2\nĠ a\nĠa a"}, {"tokenizer.model", pieces}}) {
    for (size_t size = 0; size < whole.size(); ++size) {
      write_file(path("m/" + name), whole.substr(0, size));
      expect_refusal("kconv dequant m a", 3, name);
    }
    write_file(path("m/" + name), whole);
  }
  succeeds("kconv dequant m a");
  write_file(path("m/merges.txt"), "");
  write_file(path("m/tokenizer.json"), "{}");
  succeeds("kconv dequant m b");
}

TEST_F(CheckpointFolders, SentenceTransformersModulesAreCarriedAlong) {
  write_file(path("m/config.json"), "{}");
  write_tensors(path("m/model.safetensors"), {{"x", noise_tensor({1})}});
  write_file(path("m/modules.json"),
             R"([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}, {"path": "3_Normalize"},
                 {"path": "../m"}])");
  write_file(path("m/1_Pooling/config.json"), "{}");
  write_tensors(path("m/2_Dense/model.safetensors"), {{"linear.weight", noise_tensor({2, 2})}});
  write_file(path("m/runs/log.json"), "{}");
  succeeds("kconv dequant m out");
  for (const std::string folder : {"1_Pooling", "2_Dense"}) {
    EXPECT_EQ(hash_tree(path("out/" + folder)), hash_tree(path("m/" + folder)));
  }
  EXPECT_FALSE(exists(path("out/runs")));
  succeeds("kconv verify out --source m");
}

// transformers reads these for BERTweet and ProphetNet, and llama.cpp's converter for PLaMo and
// RWKV.
TEST_F(CheckpointFolders, VocabulariesWithRareNamesAreCarriedAlong) {
  const std::string source = copy_of("encodings/gptq-v1-int4", "source");
  const std::vector<std::string> names{"bpe.codes", "prophetnet.tokenizer", "tokenizer.jsonl",
                                       "rwkv_vocab_v20230424.txt"};
  for (const std::string& name : names) write_file(path("source/" + name), name);
  succeeds("kconv dequant " + source + " out");
  for (const std::string& name : names) EXPECT_EQ(read_file(path("out/" + name)), name);
}

// transformers reads these for InstructBLIP, Qwen2.5-Omni, WeatherNext, MMS and Wav2Vec2. Without
// the first two it uses the main tokenizer in their place.
TEST_F(CheckpointFolders, AProcessorsFoldersAndSideDataAreCarriedAlong) {
  write_file(path("m/config.json"), "{}");
  write_tensors(path("m/model.safetensors"), {{"x", noise_tensor({1})}});
  const std::vector<std::string> names{"qformer_tokenizer/tokenizer_config.json",
                                       "qformer_tokenizer/vocab.txt",
                                       "spk_dict.pt",
                                       "attention_mask.safetensors",
                                       "adapter.fra.safetensors",
                                       "alphabet.json",
                                       "language_model/5gram.bin"};
  for (const std::string& name : names) write_file(path("m/" + name), name);
  write_file(path("m/checkpoint-500/tokenizer_config.json"), "{}");
  succeeds("kconv dequant m out");
  for (const std::string& name : names) EXPECT_EQ(read_file(path("out/" + name)), name);
  EXPECT_FALSE(exists(path("out/checkpoint-500")));
  succeeds("kconv verify out --source m");
}

TEST_F(CheckpointFolders, ACopyWithOtherBpeCodesFails) {
  for (const std::string folder : {"a", "b"}) {
    write_file(path(folder + "/config.json"), "{}");
    write_tensors(path(folder + "/model.safetensors"), {{"x", noise_tensor({1})}});
    write_file(path(folder + "/bpe.codes"), folder + " c 1\n");
  }
  EXPECT_EQ(typed("kconv verify b --source a").status, 1);
  write_file(path("b/bpe.codes"), read_file(path("a/bpe.codes")));
  succeeds("kconv verify b --source a");
}

// transformers saves only the first of each pair, for BLOOM, T5, BERT, T5Gemma, GIT, XLM,
// ProphetNet and GPT-NeoX.
TEST_F(CheckpointFolders, ACopyMayLackAnyTiedWeight) {
  const RawTensor ones = float_tensor(kF32, {2}, std::array{1.0F, 1.0F});
  const RawTensor other = float_tensor(kF32, {2}, std::array{1.0F, -1.0F});
  for (const auto& [original, tied] : std::vector<std::pair<std::string, std::string>>{
           {"transformer.word_embeddings.weight", "lm_head.weight"},
           {"shared.weight", "encoder.embed_tokens.weight"},
           {"bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"},
           {"cls.predictions.bias", "cls.predictions.decoder.bias"},
           {"model.decoder.embed_tokens.weight", "lm_head.out_proj.weight"},
           {"git.embeddings.word_embeddings.weight", "output.weight"},
           {"transformer.embeddings.weight", "pred_layer.proj.weight"},
           {"prophetnet.word_embeddings.weight", "prophetnet.decoder.word_embeddings.weight"},
           {"gpt_neox.embed_in.weight", "embed_out.weight"}}) {
    SCOPED_TRACE(tied);
    write_tensors(path("one.safetensors"), {{original, ones}});
    write_tensors(path("both.safetensors"), {{original, ones}, {tied, ones}});
    write_tensors(path("untied.safetensors"), {{original, ones}, {tied, other}});
    succeeds("kconv verify one.safetensors --source both.safetensors");
    succeeds("kconv verify both.safetensors --source one.safetensors");
    EXPECT_EQ(typed("kconv verify one.safetensors --source untied.safetensors").status, 1);
  }
}

// As in a Marian that does not share its embeddings. The encoder's shard comes first.
TEST_F(CheckpointFolders, AHeadIsTiedToTheDecodersEmbedding) {
  const RawTensor ones = float_tensor(kF32, {2}, std::array{1.0F, 1.0F});
  const RawTensor other = float_tensor(kF32, {2}, std::array{1.0F, -1.0F});
  const std::string encoders = "model.encoder.embed_tokens.weight";
  const std::string decoders = "model.decoder.embed_tokens.weight";
  write_tensors(path("m/1.safetensors"), {{encoders, other}});
  write_tensors(path("m/2.safetensors"), {{decoders, ones}});
  write_file(path("m/model.safetensors.index.json"),
             fmt::format(R"({{"weight_map": {{"{}": "1.safetensors", "{}": "2.safetensors"}}}})",
                         encoders, decoders));
  write_tensors(path("all.safetensors"),
                {{encoders, other}, {decoders, ones}, {"lm_head.weight", ones}});
  succeeds("kconv verify m --source all.safetensors");
}

// transformers reports this head as missing, and gives it random weights.
TEST_F(CheckpointFolders, ACopyThatLacksAnUntiedHeadFails) {
  const RawTensor ones = float_tensor(kF32, {2}, std::array{1.0F, 1.0F});
  RawTensors tensors{{"shared.weight", ones}};
  const auto save = [&](const std::string& folder) {
    write_file(path(folder + "/config.json"), R"({"tie_word_embeddings": false})");
    write_tensors(path(folder + "/model.safetensors"), tensors);
  };
  save("bare");
  tensors["encoder.embed_tokens.weight"] = ones;
  save("shared");
  tensors["lm_head.weight"] = ones;
  save("whole");
  succeeds("kconv verify bare --source shared");
  EXPECT_EQ(typed("kconv verify bare --source whole").status, 1);
}

// transformers drops DeepSeek V3's layer for multi-token prediction, which has these tensors.
TEST_F(CheckpointFolders, ACopyMayLackAPredictionLayersHead) {
  const std::string source = copy_of("kimi-k2");
  edit_tensors(source, [](RawTensors& tensors) {
    tensors["model.layers.3.eh_proj.weight"] = noise_tensor({8});
    tensors["model.layers.3.embed_tokens.weight"] = tensors.at("model.embed_tokens.weight");
    tensors["model.layers.3.shared_head.head.weight"] = tensors.at("lm_head.weight");
  });
  succeeds(fmt::format("kconv verify {} --source {}", data_path("kimi-k2"), source));
}

// transformers drops the first two from Qwen3-Next and GLM-4.5, and the third from Gemma 3n and 4.
TEST_F(CheckpointFolders, ACopyOfAnyModelMayLackWhatTransformersDrops) {
  const RawTensor noise = noise_tensor({2});
  const auto save = [&](const std::string& folder, const std::vector<std::string>& modules) {
    RawTensors tensors{{"model.norm.weight", noise}};
    for (const std::string& module : modules) tensors[module + ".weight"] = noise;
    write_file(path(folder + "/config.json"),
               R"({"text_config": {"num_hidden_layers": 2, "num_kv_shared_layers": 1}})");
    write_tensors(path(folder + "/model.safetensors"), tensors);
  };
  save("bare", {});
  for (const std::vector<std::string>& modules : std::vector<std::vector<std::string>>{
           {"mtp.fc", "mtp.norm"},
           {"model.layers.2.eh_proj", "model.layers.2.enorm"},
           {"model.layers.1.self_attn.k_proj", "model.layers.1.self_attn.v_proj"}}) {
    SCOPED_TRACE(modules.front());
    save("whole", modules);
    succeeds("kconv verify bare --source whole");
  }
  for (const char* module :
       {"model.layers.0.self_attn.k_proj", "model.audio_tower.layers.1.self_attn.k_proj"}) {
    save("whole", {module});
    EXPECT_EQ(typed("kconv verify bare --source whole").status, 1) << module;
  }
}

TEST_F(CheckpointFolders, TheCachesPathIsExpandedAsInHuggingfaceHub) {
  write_tensors(path("a b/$NONE/hub/models--o--m/snapshots/1/model.safetensors"),
                {{"x", noise_tensor({1})}});
  for (const std::string setting : {"HF_HOME='~/a b/$NONE'", "HF_HOME='$HOME/${PART}/$NONE'",
                                    "HF_HUB_CACHE='~/$PART/$NONE/hub'"}) {
    const std::string shell =
        fmt::format("unset HF_HUB_CACHE HUGGINGFACE_HUB_CACHE NONE; export HOME={} PART='a b' {}",
                    path(), setting);
    const Outcome outcome = Process({"kconv", "inspect", "o/m"}, shell).wait();
    EXPECT_EQ(outcome.status, 0) << setting << ": " << outcome.err;
  }
}

TEST_F(CheckpointFolders, NoVariantIsWrittenThatTransformersMayLoadWrongly) {
  write_file(path("m/config.json"), R"({"model_type": "novel"})");
  write_tensors(path("m/model.safetensors"), {{"layers.0.q_proj.weight", noise_tensor({4, 64})}});
  expect_refusal("kconv quantize m out --type int8-g64", 3, "model_type \"novel\"");
}

TEST_F(CheckpointFolders, AHeadThatIsAlsoTheEmbeddingIsNotPacked) {
  write_file(path("m/config.json"), R"({"model_type": "llama", "tie_word_embeddings": true})");
  write_tensors(path("m/model.safetensors"), {{"layers.0.q_proj.weight", noise_tensor({4, 64})},
                                              {"lm_head.weight", noise_tensor({8, 64})}});
  expect_refusal("kconv quantize m out --type int8-g64 --output-tensor-type int8-g64", 2,
                 "is its embedding too");
}

TEST_F(CheckpointFolders, RotatedWeightsAreRefusedAndTheirListIsCompared) {
  write_file(copy_of("kimi-k2", "m") + "/hadamard_packing.json", R"({"schema_version": 1})");
  for (const char* command : {"kconv quantize m a.gguf", "kconv extract m s", "krun -m m -p Hi"}) {
    expect_refusal(command, 3, "hadamard_packing.json: says that the weights need rotated inputs");
  }
  EXPECT_EQ(typed("kconv verify " + data_path("kimi-k2") + " --source m").status, 1);
}

TEST_F(CheckpointFolders, AnEmbeddingModelsOwnCodeIsRefused) {
  const std::string name = "checkpoints/qwen3-embedding/Willow-Falcon-Chat";
  replace_in_file(copy_of(name, "a") + "/modules.json", "sentence_transformers.", "custom_st.");
  expect_refusal("kconv quantize a a.gguf", 3, "lists the module \"custom_st.");
  replace_in_file(copy_of(name, "b") + "/config.json", "{", R"({"auto_map":
      {"AutoModel": "m.BiModel", "AutoModelForCausalLM": "m.Qwen3ForCausalLM"},)");
  expect_refusal("kconv quantize b b.gguf", 3, "m.BiModel");
}

// llama.cpp's converter writes 3.
TEST_F(CheckpointFolders, AnEmbeddingConfigGivesThePooling) {
  remove_path(copy_of("checkpoints/qwen3-embedding/Willow-Falcon-Chat", "m") + "/modules.json");
  write_file(path("m/embedding_config.json"), R"({"pooling": "mean"})");
  expect_refusal("kconv quantize m a.gguf", 3, "pooling");
  write_file(path("m/embedding_config.json"), R"({"pooling": "last_token"})");
  succeeds("kconv quantize m a.gguf");
  EXPECT_EQ(read_gguf(system_files(), path("a.gguf")).metadata.count("qwen3.pooling_type"), 3);
}

TEST_F(CheckpointFolders, OtherTrainersLoraIsNotCopiedUnmerged) {
  for (const std::string part : {"lora_a", "lora_down.weight", "adapter.linear_in.weight"}) {
    write_tensors(path("m/model.safetensors"), {{"q_proj.weight", noise_tensor({2, 2})},
                                                {"q_proj." + part, noise_tensor({1, 2})}});
    expect_refusal("kconv dequant m out", 3, "LoRA adapter that is not in peft's form");
  }
}

TEST_F(CheckpointFolders, Mxfp4IsReadByItsExponentsAlone) {
  const auto edited = [&](const std::string& name, auto edit) {
    edit_tensors(copy_of("encodings/ct-mxfp4", name), [&](RawTensors& tensors) {
      for (const auto& [key, scales] : RawTensors(tensors)) {
        if (key.ends_with("_scale")) edit(tensors, key.substr(0, key.rfind('_')), scales);
      }
    });
  };
  edited("a", [](RawTensors& tensors, const std::string& weight, const RawTensor& scales) {
    tensors[weight + "_scale"] = noise_tensor(scales.shape);
  });
  expect_refusal("kconv dequant a out", 3, "scale_dtype");
  edited("b", [](RawTensors& tensors, const std::string& weight, const RawTensor& scales) {
    tensors[weight + "_zero_point"] = {"U8", scales.shape, std::string(scales.bytes.size(), '\0')};
  });
  succeeds("kconv dequant b out");
  succeeds("kconv dequant " + data_path("encodings/ct-mxfp4") + " plain");
  EXPECT_TRUE(read_tensors(path("out")) == read_tensors(path("plain")));
}

TEST_F(CheckpointFolders, TheOrderOfSamplersReachesTheKeys) {
  write_file(copy_of("kimi-k2", "m") + "/generation_config.json", R"({"sequence": "top_k;top_p"})");
  succeeds("kconv quantize m a.gguf");
  EXPECT_EQ(read_gguf(system_files(), path("a.gguf")).metadata.string("general.sampling.sequence"),
            "top_k;top_p");
}

TEST_F(CheckpointFolders, AQwen2AddsItsPrefixSpaceUnderAnyClass) {
  const std::string model = copy_of("checkpoints/qwen3-embedding/Willow-Falcon-Chat", "m");
  replace_in_file(model + "/config.json", "\"qwen3\"", "\"qwen2\"");
  write_file(model + "/tokenizer_config.json",
             R"({"tokenizer_class": "PreTrainedTokenizerFast", "add_prefix_space": true})");
  EXPECT_THAT(failure_of(ErrorKind::kInput,
                         [&] { read_vocabulary(Checkpoint(system_files(), model), 512); }),
              HasSubstr("add_prefix_space"));
}

TEST_F(CheckpointFolders, AnAdaptersGenerationSettingsLoseNoneOfItsBases) {
  const std::string base = copy_of("checkpoints/lora-beside-base/Saffron-Saffron-Chat", "base");
  for (const std::string name : {"/adapter_config.json", "/adapter_model.safetensors"}) {
    write_file(path("tuned") + name, read_file(base + name));
    remove_path(base + name);
  }
  replace_in_file(path("tuned/adapter_config.json"), R"("base_model_name_or_path")",
                  fmt::format(R"("base_model_name_or_path": "{}", "revision")", base));
  write_file(path("tuned/generation_config.json"), R"({"eos_token_id": 1})");
  remove_path(base + "/generation_config.json");
  expect_refusal("kconv quantize tuned a.gguf", 3, "lacks a value of \"eos_token_id\"");
  write_file(base + "/generation_config.json", R"({"eos_token_id": 1, "suppress_tokens": [2]})");
  expect_refusal("kconv quantize tuned a.gguf", 3, "lacks a value of \"suppress_tokens\"");
}

TEST_F(CheckpointFolders, ACardGivesItsLicenceInAnyEncodingAndBeforeAFault) {
  std::string wide("\xFF\xFE\0\0", 4);
  for (const char c : std::string_view("---\nlicense: mit\n---\n\f")) wide += {c, 0, 0, 0};
  copy_of("kimi-k2", "m");
  for (const std::string& card : {wide, std::string("---\nlicense: mit\nname: caf\xE9 x\n---\n")}) {
    write_file(path("m/README.md"), card);
    succeeds("kconv quantize m a.gguf --force");
    EXPECT_EQ(read_gguf(system_files(), path("a.gguf")).metadata.string("general.license"), "mit");
  }
  expect_refusal("kconv edit a.gguf --override-kv tokenizer.chat_template=str:{%if", 2,
                 "Jinja tag");
}

TEST_F(CheckpointFolders, Qwen3sRerankerIsKnownByItsCardAlone) {
  const std::string source = copy_of("checkpoints/qwen3-reranker/Qwen3-Reranker-Tundra", "m");
  succeeds("kconv quantize m listed.gguf");
  remove_path(source + "/modules.json");
  succeeds("kconv quantize m named.gguf");
  EXPECT_TRUE(read_file(path("named.gguf")) == read_file(path("listed.gguf")));
  succeeds("kconv dequant m plain");
  remove_path(path("plain/README.md"));
  EXPECT_THAT(succeeds("kconv quantize plain a.gguf --json").out, HasSubstr("cls.output.weight"));
}

TEST_F(CheckpointFolders, AValueHeadInAnAdapterIsLeftOut) {
  const std::string source = copy_of("checkpoints/lora-beside-base/Saffron-Saffron-Chat", "m");
  succeeds("kconv quantize m plain.gguf");
  write_file(path("adapter/model.safetensors"), read_file(source + "/adapter_model.safetensors"));
  RawTensors tensors = read_tensors(path("adapter"));
  tensors["base_model.model.v_head.summary.weight"] = noise_tensor({1, 8});
  write_tensors(source + "/adapter_model.safetensors", tensors);
  succeeds("kconv quantize m headed.gguf");
  EXPECT_TRUE(read_file(path("headed.gguf")) == read_file(path("plain.gguf")));
}

TEST_F(CheckpointFolders, AWholeNumberStandsForAnyOfKimiK3sFloats) {
  succeeds("kconv quantize " + data_path("kimi-k3") +
           " a.gguf --override-kv kimi-k3.activation.situ_beta=int:4");
  EXPECT_EQ(read_gguf(system_files(), path("a.gguf")).metadata.real("kimi-k3.activation.situ_beta"),
            4);
}

TEST_F(CheckpointFolders, AnEmptyTemplateIsNotTakenForNone) {
  write_file(copy_of("kimi-k2", "m") + "/chat_template.jinja", "");
  expect_refusal("krun -m m --chat -p Hi -n 1", 3, "its chat template is empty");
}

}  // namespace
}  // namespace kconv
