// Checkpoints as people have them, and the small variants that kconv makes.
#include "formats/checkpoint.h"
#include "quant/group_codes.h"
#include "tests/support/commands.h"
#include "tests/support/targets.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

class CheckpointFiles : public CommandTest<> {
 protected:
  void expect_golden(const std::string& typed, const std::string& prelude = ":") const {
    const Outcome outcome =
        Process({"kconv", "dequant", typed, path("out"), "--force"}, prelude).wait();
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_TRUE(read_tensors(path("out")) == read_tensors(fixture_ + "/expected.safetensors"))
        << typed;
  }

  const std::string fixture_ = data_path("encodings/gptq-v1-int4");
};

TEST_F(CheckpointFiles, TheHubCacheIsReadThroughItsLinks) {
  const std::string repository = path("hub/models--org--name");
  const std::string snapshot = repository + "/snapshots/abc";
  system_files().make_directories(snapshot);
  for (const std::string name : {"config.json", "model.safetensors"}) {
    const std::string blob = "/blobs/" + std::to_string(name.size());
    write_file(repository + blob, read_file(fixture_ + "/" + name));
    link_file("../.." + blob, snapshot + "/" + name, true);
  }
  const std::string prelude = "export HF_HUB_CACHE=" + path("hub");
  for (const std::string& typed : {std::string("org/name"), std::string("org/name/"), repository,
                                   snapshot + "/", snapshot + "/model.safetensors"}) {
    expect_golden(typed, prelude);
  }
  write_file(repository + "/snapshots/def/config.json", "{}");
  expect_refusal("kconv inspect " + repository, 3, "holds 2 revisions");
  write_file(repository + "/refs/main", "abc\r\n");
  expect_golden("org/name", prelude);
  write_file(repository + "/refs/main", "def");
  write_file(repository + "/blobs/123.incomplete", "");
  expect_refusal("kconv inspect " + repository, 3, "a download into it is unfinished");
}

TEST_F(CheckpointFiles, AreNeverJudgedByTheManifestOfSplitsWithTheirName) {
  copy_of("scribe", "source");
  succeeds("kconv quantize source a.gguf");
  succeeds("kconv split a.gguf source --split-max-tensors 30");
  for (const char* words : {"source", "source/ --checksums", "source --source a.gguf"}) {
    expect_refusal(std::string("kconv verify ") + words, 3, "describes other files");
  }
  succeeds("kconv verify source-00001-of-00002.gguf --checksums");
}

TEST_F(CheckpointFiles, ANearMissIsNamedForWhatItIs) {
  copy_of("scribe", "source");
  succeeds("kconv extract source store");
  expect_refusal("kconv dequant source a.gguf", 2, "names a GGUF");
  expect_refusal("kconv inspect store.kconv", 3, "is a manifest");
  expect_refusal("krun -p a -m store/experts", 3, "name the store");
  expect_refusal("kconv verify source/config.json", 3, "is not a GGUF or a checkpoint");
  system_files().make_directories(path("begun"));
  expect_refusal("kconv verify begun", 3, "add --preset or --config");
  for (const std::string name : {"begun", "begun.gguf"}) {
    write_file(path(name + ".kconv.journal"), "not empty");
    expect_refusal("krun -p a -m " + name, 3, "is unfinished");
  }
}

TEST_F(CheckpointFiles, AwkwardPathsAndJsonGiveTheSameTensors) {
  const std::string source = copy_of("encodings/gptq-v1-int4", "mod\u00E8le 7 \u6A21\u578B");
  write_file(
      source + "/config.json",
      "\xEF\xBB\xBF{\r\n\"a\": NaN, \"b\": -Infinity, \"dtype\": null, \"quantization_config\":\r\n"
      R"({"sym": null, "group_size": 64.0, "quant_method": "GPTQ", "bits": 4.0, "dynamic": null}})"
      "\r\n");
  expect_golden(source + "//");
}

TEST_F(CheckpointFiles, EachWayOfBeingIncompleteIsNamed) {
  write_tensors(path("model-00001-of-00001.safetensors"), {{"x", noise_tensor({1})}});
  expect_refusal("kconv inspect .", 3, "download their index");
  write_file(path("model.safetensors.index.json"),
             R"({"weight_map": {"x": "model-00001-of-00002.safetensors"}})");
  expect_refusal("kconv inspect .", 3, "the index is stale");
  write_file(path(".cache/huggingface/download/x.1.incomplete"), "");
  expect_refusal("kconv inspect .", 3, "a download is unfinished");
  write_tensors(path("model-00001-of-00002.safetensors"), {{"x", noise_tensor({1})}});
  succeeds("kconv inspect .");
  EXPECT_THAT(succeeds("kconv dequant model-00001-of-00002.safetensors o --dry-run").err,
              HasSubstr("one shard of several"));
  write_file(path("model-00001-of-00002.safetensors.aria2"), "");
  expect_refusal("kconv inspect .", 3, "is still being downloaded");
  write_file(path("pytorch_model.bin"), "PK\3\4 and so on");
  expect_refusal("kconv inspect pytorch_model.bin", 3, "is a pickle");
}

TEST_F(CheckpointFiles, AVariantIsReadByName) {
  const std::string source = copy_of("encodings/gptq-v1-int4");
  move_path(source + "/model.safetensors", source + "/model.gptq.safetensors");
  write_tensors(source + "/model.fp16-00001-of-00001.safetensors", {{"x", noise_tensor({7})}});
  write_file(source + "/model.safetensors.index.fp16.json",
             R"({"weight_map": {"x": "model.fp16-00001-of-00001.safetensors"}})");
  expect_refusal("kconv dequant source out", 3, "give --variant gptq or fp16");
  expect_refusal("kconv dequant source out --variant int8", 3, "neither model.int8.safetensors");
  succeeds("kconv dequant source out --variant gptq");
  EXPECT_TRUE(read_tensors(path("out")) == read_tensors(source + "/expected.safetensors"));
  EXPECT_EQ(succeeds("kconv inspect source --variant fp16 --json").json()["parameters"].count(), 7);
  succeeds("kconv verify source --variant fp16");
}

using SmallVariants = CommandTest<>;

TEST_F(SmallVariants, PassTheQualityGateAndRepackExactly) {
  const std::string scribe = data_path("scribe");
  succeeds("kconv dequant " + scribe + " half --dtype f16");
  succeeds("kconv quantize half int8 --type INT8-g64 --token-embedding-type int8-g32");
  succeeds("krun compare -m int8 --base half --chunks 1 -c 64 --max-kl 0.002");
  succeeds("kconv verify int8 --checksums");
  const Json report = succeeds("kconv quantize int8 a.gguf --json").json();
  EXPECT_EQ(report["inexact_scales"].count(), 0);
  EXPECT_EQ(report["types"].items()[0]["type"].text(), "Q8_0");
}

// compressed-tensors' target "Linear" does not match an embedding.
TEST_F(SmallVariants, NameAnEmbeddingThatHasTheLayersType) {
  write_file(path("source/config.json"), R"({"model_type": "olmo2"})");
  write_tensors(path("source/model.safetensors"),
                {{"model.embed_tokens.weight", noise_tensor({9, 64})},
                 {"model.layers.0.mlp.up_proj.weight", noise_tensor({5, 64})}});
  succeeds("kconv quantize source out int8-g64 --token-embedding-type int8-g64");
  EXPECT_THAT(read_file(path("out/config.json")), HasSubstr("embed_tokens$"));
  succeeds("kconv verify out --source source");
}

TEST_F(SmallVariants, QuantizeOnlyWhatIsPlainlyLinear) {
  write_file(path("source/config.json"), R"({"model_type": "deepseek_v4"})");
  write_tensors(path("source/model.safetensors"),
                {{"model.embed_tokens.weight", noise_tensor({9, 64})},
                 {"model.layers.0.attn.wq_a.weight", noise_tensor({5, 128})},
                 {"model.layers.0.attn.wq_b.weight", noise_tensor({5, 160})},
                 {"model.layers.0.attn.wkv.weight", noise_tensor({5, 40})},
                 {"model.layers.0.ffn.gate.weight", noise_tensor({4, 64})}});
  EXPECT_THAT(succeeds("kconv quantize source out int8-g64").err,
              AllOf(HasSubstr("1 tensor took smaller groups"), HasSubstr("no multiple of 32"),
                    HasSubstr("not plainly linear")));
  const RawTensors tensors = read_tensors(path("out"));
  EXPECT_THAT(tensors.at("model.layers.0.attn.wq_a.weight_scale").shape, ElementsAre(5, 2));
  EXPECT_THAT(tensors.at("model.layers.0.attn.wq_b.weight_scale").shape, ElementsAre(5, 5));
  EXPECT_TRUE(tensors.at("model.layers.0.ffn.gate.weight") == noise_tensor({4, 64}));
  succeeds("kconv dequant out back --dtype f32");
  succeeds("kconv dequant source wide --dtype f32");
  for (const auto& [name, tensor] : read_tensors(path("wide"))) {
    EXPECT_LT(relative_error(tensor.as<float>(), read_tensors(path("back")).at(name).as<float>()),
              0.01);
  }

  expect_refusal("kconv quantize source int8-g64", 2, "OUT is required");
  expect_refusal("kconv quantize source a.gguf --type int4-g32", 2, "names a GGUF");
  expect_refusal("kconv quantize source b --type int4-g48", 2, "-g32, -g64 or -g128");
  expect_refusal("kconv quantize source b --type int4-g32 --pure", 2, "--pure: is for a GGUF");
  expect_refusal("kconv quantize source b --type int4-g32 --output-tensor-type Q8_0", 2,
                 "must suit");
  expect_refusal("kconv quantize source b --type int4-g32 --output-tensor-type int8-g32", 2,
                 "no head");
  expect_refusal("kconv quantize source b.gguf --max-shard-size 1G", 2, "--split-max-size");
}

TEST(GroupCodes, AreTheSameOnEveryTargetAndKeepZeros) {
  std::vector<float> weights = gaussian(size_t{128} * 37);
  std::fill_n(weights.begin(), 128, 0);
  weights[200] = 3000;
  for (const Codec* scale_type : {&kF32, &kF16, &kBF16}) {
    for (const auto& [form, zero] : std::map<CodeForm, uint8_t>{{CodeForm::kPackedNibbles, 0x88},
                                                                {CodeForm::kPackedBytes, 0x80},
                                                                {CodeForm::kSignedBytes, 0}}) {
      const GroupCodecs codecs = group_codecs(form, 16 * bits_of(form), *scale_type);
      for (const Codec* codec : {&codecs.codes, &codecs.scales}) {
        std::vector<uint8_t> first;
        on_every_target([&] {
          std::vector<uint8_t> bytes(codec->bytes_for(weights.size()));
          codec->encode(weights, bytes);
          if (first.empty()) first = bytes;
          EXPECT_EQ(bytes, first);
        });
        EXPECT_TRUE(codec == &codecs.scales || first[0] == zero);
      }
    }
  }
}

}  // namespace
}  // namespace kconv
