// No job costs a user their only copy: --consume-source, --replace-in, and two runs on one output.
#include "convert/executor/only_copy.h"
#include "convert/executor/output_lock.h"

#include "convert/executor/zero_report.h"
#include "convert/layout.h"
#include "convert/stages/compress.h"
#include "convert/stages/extract.h"
#include "convert/version.h"
#include "formats/imatrix.h"
#include "formats/io/path.h"
#include "tests/runtime/token_files.h"
#include "tests/support/commands.h"
#include "tests/support/consuming.h"
#include "tests/support/downloads.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

// Pretends that one folder is in memory and all else on a disk, and that another is read-only.
class OddFiles final : public ForwardingFiles {
 public:
  OddFiles() : ForwardingFiles(system_files()) {}

  bool is_in_memory(const std::string& path) override { return path.ends_with("/memory"); }
  bool is_writable(const std::string& directory) override {
    return !directory.ends_with("/read-only") && real().is_writable(directory);
  }
  // As a sticky folder does, which is writable.
  void remove(const std::string& path) override {
    if (path.find("/sticky/") != std::string::npos) fail_resource("{}: cannot remove", path);
    real().remove(path);
  }
};

class OnlyCopy : public CommandTest<> {
 protected:
  static constexpr const char* kFirst = "/model-00001-of-000003.safetensors";
  static constexpr DequantOptions kSmallShards{.max_shard_bytes = 1'000'000};

  OnlyCopy() { copy_of("kimi-k2", "k2"); }

  Planner to_gguf(const std::string& out, QuantizeOptions options = {}) const {
    options.splits = {.most_tensors = 8};
    return [=, this](const Checkpoint& from) {
      return plan_quantize(Weights(from), path(out), options);
    };
  }

  Planner to_store(const std::string& out, const ExtractOptions& options = {}) const {
    return [=, this](const Checkpoint& from) {
      return plan_store(system_files(), StoreSource(from), path(out), options);
    };
  }

  void expect_whole(const std::string& source) const {
    EXPECT_THAT(list_tree(path(source)), testing::IsSupersetOf(list_tree(data_path("kimi-k2"))));
  }

  // Leaves a store and its records as they are.
  void expect_no_replacement(const std::string& text, const std::string& flags = "") const {
    expect_refusal("kconv extract new store --replace-in store/experts" + flags, 3, text);
  }
};

TEST_F(OnlyCopy, IsNotFinishedFromAnotherRevision) {
  write_download_records(path("k2"));
  consume_until_gone(path("k2"), path("a.gguf"), to_gguf("a.gguf"), path("k2") + kFirst);
  const std::string last = "model-00003-of-000003.safetensors";
  const auto fetch = [&](const std::string& commit, const std::string& bytes) {
    write_file(path("k2/" + last), bytes);
    write_file(path("k2/.cache/huggingface/download/" + last + ".metadata"),
               fmt::format("{}\n{}\n9e9\n", commit, sha256(bytes_of(bytes))));
  };
  const std::string original = read_file(path("k2/" + last));
  fetch(std::string(40, 'b'), original.substr(0, original.size() - 2) + "a<");
  const std::string command = "kconv quantize k2 a.gguf --split-max-tensors 8 --consume-source";
  expect_refusal(command, 3, last + " --revision " + kCommit);
  fetch(kCommit, original);
  succeeds(command);
  succeeds("kconv verify a.gguf --source " + data_path("kimi-k2"));
}

TEST_F(OnlyCopy, SplitsGoByTheirWholeNameWhenAllAreGone) {
  succeeds("kconv quantize k2 s.gguf --split-max-tensors 30");
  succeeds("kconv merge s.gguf m.gguf --consume-source");
  EXPECT_THAT(succeeds("kconv merge s.gguf m.gguf --consume-source").out,
              HasSubstr("already finished"));
}

TEST_F(OnlyCopy, AJobThatResumesWithLeaveToReplaceSparesIt) {
  const std::string forced = "kconv quantize " + data_path("kimi-k2") + " o --split-max-tensors 8";
  WatchedFiles files;
  files.before = [](std::string_view, const std::string& where) {
    if (where.find("-tmp-o-00002") != std::string::npos && exists(where)) fail_resource("full");
  };
  const Checkpoint checkpoint(system_files(), data_path("kimi-k2"));
  failure_of(ErrorKind::kResource,
             [&] { run_job(files, to_gguf("o")(checkpoint), {.force = true}); });
  succeeds("kconv quantize k2 o.gguf Q8_0 --split-max-tensors 8 --force --consume-source");
  expect_refusal(forced, 2, "is the only copy");
}

TEST_F(OnlyCopy, NoGgufTakesThePlaceOfAnExpertOrARecord) {
  succeeds("kconv extract k2 s --consume-source");
  for (const char* part : {"s/experts/L1-E0.bin", "s.kconv"}) {
    expect_refusal(fmt::format("kconv quantize {} {} --force", data_path("kimi-k2"), part), 2,
                   "is the only copy");
  }
}

TEST_F(OnlyCopy, AValueThatTheTypeCannotHoldIsFoundBeforeAnyShardGoes) {
  patch_tensor(path("k2"), "lm_head.weight", "\x80\x49");
  const Hashes before = hash_tree(path());
  for (const char* command : {"dequant k2 a --dtype f16 --max-shard-size 1M",
                              "quantize k2 a.gguf --type F16 --split-max-tensors 8"}) {
    const Outcome outcome = typed(fmt::format("kconv {} --consume-source", command));
    EXPECT_EQ(outcome.status, 3);
    EXPECT_THAT(outcome.err, HasSubstr("too large for F16"));
    EXPECT_EQ(hash_tree(path()), before);
  }
  succeeds("kconv dequant k2 a --dtype bf16 --consume-source");
}

TEST_F(OnlyCopy, AJobIsFinishedAlthoughTheFilesBesideItsSourceHaveChanged) {
  write_file(path("k2/README.md"), "A model");
  write_file(path("k2/LICENSE"), "Free");
  dequant(path("k2"), path("usual"), kSmallShards);
  dequant_until_gone(path("k2"), path("a"), kSmallShards, path("k2") + kFirst);
  write_file(path("k2/notes.md"), "Monday");
  write_file(path("k2/README.md"), "A longer text");
  remove_path(path("k2/LICENSE"));
  expect_refusal("kconv dequant k2 a --max-shard-size 1M --dtype f16", 2, "notes.md is new");
  EXPECT_THAT(succeeds("kconv dequant k2 a --max-shard-size 1M --consume-source").err,
              HasSubstr("README.md has changed, notes.md is new, LICENSE is missing"));
  EXPECT_EQ(hash_tree(path("a")), hash_tree(path("usual")));
}

TEST_F(OnlyCopy, SoIsOneWhoseRecipeHasBeenEdited) {
  write_file(path("recipe"), "attn_output=Q8_0\n");
  const std::string line =
      "kconv quantize k2 a/a.gguf --tensor-type-file recipe --split-max-tensors 8";
  succeeds("kconv quantize k2 usual/a.gguf --tensor-type-file recipe --split-max-tensors 8");
  const auto plan_from = [&](const Checkpoint& from) {
    Plan plan = plan_quantize(Weights(from), path("a/a.gguf"),
                              {.types = {.rules = {TypeRule("attn_output=Q8_0", "recipe", true)}},
                               .splits = {48'000'000'000, 8}});
    plan.source.option_files = {path("recipe")};
    return plan;
  };
  consume_until_gone(path("k2"), path("a/a.gguf"), plan_from, path("k2") + kFirst);
  write_file(path("other"), "attn_output=Q4_0\n");
  expect_refusal("kconv quantize k2 a/a.gguf --tensor-type-file other --split-max-tensors 8", 2,
                 "(it had --tensor-type ");
  write_file(path("recipe"), "attn_output=Q4_0\n");
  EXPECT_THAT(succeeds(line).err, HasSubstr("a file of options has changed"));
  for (const auto& [name, hash] : hash_tree(path("usual"))) {
    if (name.ends_with(".kconv")) continue;
    EXPECT_EQ(hash_tree(path("a"))[name], hash) << name;
  }
}

TEST_F(OnlyCopy, ASourceIsKeptIfTheOptionsMayRuinTheOutput) {
  const Hashes before = hash_tree(path("k2"));
  for (const char* flags : {"--remove-kv tokenizer.ggml.tokens", "--output-tensor-type IQ1_S",
                            "--pre-tokenizer gpt-2", "--pre-tokenizer gpt4-o", "--prune-layers 1",
                            "--override-kv deepseek2.rope.freq_base=int:100000"}) {
    succeeds(fmt::format("kconv quantize k2 a.gguf --force --consume-source {}", flags));
    EXPECT_EQ(hash_tree(path("k2")), before) << flags;
  }
}

TEST_F(OnlyCopy, ASourceIsKeptIfItsPreTokenizerIsOnlyAGuess) {
  replace_in_file(path("k2/tokenizer_config.json"), "\"TikTokenTokenizer\"", "\"Other\"");
  replace_in_file(path("k2/config.json"), "\"kimi_k2\"", "\"deepseek_v3\"");
  succeeds("kconv quantize k2 a.gguf --pre-tokenizer qwen2 --consume-source");
  EXPECT_TRUE(exists(path("k2") + kFirst));
}

TEST_F(OnlyCopy, NoEditGoesOnWhileAnotherRunHasTheOutput) {
  succeeds("kconv quantize k2 a.gguf --split-max-tensors 99 --no-tensor-first-split");
  const OutputLock lock(system_files(), path("a.gguf"));
  EXPECT_EQ(typed("kconv edit a.gguf --override-kv general.name=str:Kimi").status, 4);
}

TEST_F(OnlyCopy, NoRepairTakesZerosOrHalfOfAnotherModel) {
  succeeds("kconv quantize k2 a.gguf");
  const std::string whole = read_file(path("a.gguf"));
  const size_t tensor_bytes = read_tensors(path("k2")).at("lm_head.weight").bytes.size();
  patch_tensor(copy_of("kimi-k2", "zeros"), "lm_head.weight", std::string(tensor_bytes, '\0'));
  patch_tensor(copy_of("kimi-k2", "tuned"), "lm_head.weight", "tuned ");
  replace_in_file(path("tuned/config.json"), "50000", "40000");
  for (const std::string source : {"zeros", "tuned"}) {
    EXPECT_EQ(typed("kconv verify a.gguf --repair --force --source " + source).status, 1);
    EXPECT_TRUE(read_file(path("a.gguf")) == whole) << source;
  }
}

TEST_F(OnlyCopy, NoEditTakesAListThatCannotBePutBack) {
  succeeds(
      "kconv quantize k2 a.gguf --split-max-tensors 99 --no-tensor-first-split --consume-source");
  expect_refusal("kconv edit a.gguf --remove-kv tokenizer.ggml.tokens", 2, "is the only copy");
  succeeds("kconv edit a.gguf --override-kv general.name=str:Kimi");
}

TEST_F(OnlyCopy, SoIsOneWhoseTypesAreInNoGguf) {
  const auto plan_from = [&](const Checkpoint& from) {
    return plan_compress(Weights(from), path("a"), {.type = {4, 32}, .max_shard_bytes = 1'000'000});
  };
  consume_until_gone(path("k2"), path("a"), plan_from, path("k2") + kFirst);
  write_file(path("k2/notes.md"), "Monday");
  expect_refusal("kconv quantize k2 a --type int4-g64 --max-shard-size 1M", 2, "is the only copy");
  succeeds("kconv quantize k2 a --type int4-g32 --max-shard-size 1M");
  succeeds("kconv verify a --source " + data_path("kimi-k2"));
}

// The first release took such a download.
TEST_F(OnlyCopy, AJobIsFinishedThoughPartOfItsSourceWasNeverFetched) {
  write_download_records(path("k2"));
  dequant_until_gone(path("k2"), path("a"), {}, path("k2") + kFirst);
  write_file(path(fmt::format("k2/.cache/huggingface/trees/{}.json", kCommit)),
             fmt::format(R"({{"files": {{"special_tokens_map.json": {{"blob_id": "{0}"}},
                                         "{1}": {{"blob_id": "{0}"}}}}}})",
                         kCommit, file_name(kFirst)));
  EXPECT_THAT(succeeds("kconv dequant k2 a --consume-source").err,
              HasSubstr("special_tokens_map.json: is part of this model, but is missing"));
  succeeds("kconv verify a --source " + data_path("kimi-k2"));
}

TEST_F(OnlyCopy, ShardsMayShareTheirLastName) {
  std::string index = R"({"weight_map": {)";
  for (const char* name : {"1", "2", "3"}) {
    write_tensors(path(fmt::format("s/{}/w.safetensors", name)),
                  {{name, noise_tensor({100, 100}, name[0])}});
    index += fmt::format(R"("{0}": "{0}/w.safetensors",)", name);
  }
  index.pop_back();
  write_file(path("s/model.safetensors.index.json"), index + "}}");
  dequant(path("s"), path("usual"), {.max_shard_bytes = 30'000});
  dequant_until_gone(path("s"), path("a"), {.max_shard_bytes = 30'000}, path("s/1/w.safetensors"));
  succeeds("kconv dequant s a --max-shard-size 30K --consume-source");
  EXPECT_EQ(hash_tree(path("a")), hash_tree(path("usual")));
  EXPECT_THAT(list_tree(path("s")), ElementsAre("model.safetensors.index.json"));
}

TEST_F(OnlyCopy, ALaterVersionFinishesInTheLayoutThatTheJobBeganWith) {
  static constexpr Codec kRevised = [] {
    Codec codec = kQ8_0;
    ++codec.revision;
    return codec;
  }();
  QuantizeOptions begun{.types = {&mix_named("Q8_0")}, .name = "short"};
  const Planner earlier = to_gguf("a/m.gguf", begun);
  run_job(system_files(), to_gguf("usual/m.gguf", begun)(Checkpoint(system_files(), path("k2"))),
          {});
  consume_until_gone(path("k2"), path("a/m.gguf"), earlier, path("k2") + kFirst);

  // The same command now gives a longer header, other types, and a new revision.
  begun.name = std::string(500, 'n');
  begun.types.rules.emplace_back("attn_output=F16", "a new mix");
  const auto later = [&](const Checkpoint& from) {
    Plan plan = to_gguf("a/m.gguf", begun)(from);
    plan.options = earlier(from).options;
    for (Section& section : plan.sections) {
      if (*section.codec == kQ8_0) section.codec = &kRevised;
    }
    return plan;
  };
  EXPECT_THAT(failure_of(ErrorKind::kUsage,
                         [&] { consume(system_files(), path("k2"), path("a/m.gguf"), later); }),
              HasSubstr("is the only copy"));
  const JobReport report =
      consume(system_files(), path("k2"), path("a/m.gguf"), [&](const Checkpoint& from) {
        return plan_as_begun(system_files(), later(from), "").value_or(later(from));
      });
  EXPECT_GT(report.resumed_bytes, 0);
  EXPECT_EQ(report.deleted_shards.size(), 2);
  Hashes expected = hash_tree(path("usual"));
  expected.erase("m.gguf.kconv");
  EXPECT_THAT(hash_tree(path("a")), testing::IsSupersetOf(expected));
}

TEST_F(OnlyCopy, AStoreIsFinishedWhereItWasMoved) {
  consume_until_gone(path("k2"), path("old/store"), to_store("old/store"), path("k2") + kFirst);
  move_path(path("old"), path("new"));
  succeeds("kconv extract k2 new/store --consume-source");
  succeeds("kconv verify new/store --checksums --source " + data_path("kimi-k2"));
  succeeds("krun -m new/store -p Hi -n 1");
}

TEST_F(OnlyCopy, AStoreOfTheFirstVersionIsFinishedThoughItsSpineWouldGainKeys) {
  for (const std::string name : {"sparse", "compact"}) {
    const std::string source = copy_of("kimi-k2", name + "-source");
    consume_until_gone(source, path(name), to_store(name, {.is_compact = name == "compact"}),
                       source + kFirst);
    // That version saved no layout, and gave the second of these tokens no key.
    remove_path(layout_path(path(name + ".kconv.consumed")));
    write_file(source + "/generation_config.json", R"({"eos_token_id": [514, 100]})");
    EXPECT_THAT(succeeds(fmt::format("kconv extract {} {} --consume-source{}", source, name,
                                     name == "compact" ? " --compact" : ""))
                    .err,
                HasSubstr("keeps the files, keys and types"));
    succeeds(fmt::format("kconv verify {} --source {}", name, data_path("kimi-k2")));
  }
}

TEST_F(OnlyCopy, AGgufOfTheFirstVersionIsFinishedThoughItsTokenizerIsReadOtherwise) {
  remove_path(path("k2/tiktoken.model"));
  write_file(path("k2/tokenizer.model"), piece_model() + piece_field("[u]", 0, kUserDefinedToken));
  // These settings give that version's keys: no whole pieces, and other tokens around a text.
  // Only those switches can be put right.
  write_file(path("k2/tokenizer_config.json"),
             R"({"added_tokens_decoder": {"268": {"content": "[u]"}}})");
  write_file(path("k2/added_tokens.json"), R"({"x y": 269})");
  succeeds("kconv quantize k2 usual/m.gguf --split-max-tensors 8");
  replace_in_file(path("k2/tokenizer_config.json"), R"("added_)",
                  R"("add_bos_token": false, "add_eos_token": true, "added_)");
  consume_until_gone(path("k2"), path("a/m.gguf"), to_gguf("a/m.gguf"), path("k2") + kFirst);
  remove_path(layout_path(path("a/m.gguf.kconv.consumed")));
  write_file(path("k2/tokenizer_config.json"), "{}");
  write_file(path("k2/added_tokens.json"), R"({"x▁y": 269})");
  EXPECT_THAT(succeeds("kconv quantize k2 a/m.gguf --split-max-tensors 8 --consume-source").err,
              HasSubstr("keeps the files, keys and types"));
  Hashes expected = hash_tree(path("usual"));
  expected.erase("m.gguf.kconv");
  EXPECT_THAT(hash_tree(path("a")), testing::IsSupersetOf(expected));
}

TEST_F(OnlyCopy, AJobThatCannotBeFinishedNamesTheVersionThatCan) {
  consume_until_gone(path("k2"), path("a.gguf"), to_gguf("a.gguf"), path("k2") + kFirst);
  const std::string remains = path("a.gguf.kconv.consumed");
  ConsumerRecord record = read_consumer(system_files(), remains).value_or(ConsumerRecord{});
  EXPECT_EQ(record.version, this_version());
  write_consumer(system_files(), remains, {{1, 2}, record.artifact, "7.7.7"});
  expect_refusal("kconv quantize k2 a.gguf --split-max-tensors 8 --consume-source", 2,
                 "repeat that command with kconv 7.7.7");
  replace_in_file(path("k2/config.json"), "\"quant_method\"", R"("novel": 1, "quant_method")");
  expect_refusal("kconv quantize k2 a.gguf --split-max-tensors 8 --consume-source", 3,
                 "or finish the job with kconv 7.7.7");
}

TEST_F(OnlyCopy, NoOtherJobClearsAwayWhatAnUnfinishedOneHasBegun) {
  const std::string other = data_path("kimi-k2");
  consume_until_gone(path("k2"), path("store"), to_store("store"), path("k2") + kFirst);
  expect_refusal("kconv spine --out store/spine.gguf --primary-experts x --src " + other, 2,
                 "is the only copy");
  expect_refusal(fmt::format("kconv dequant {} a --manifest store.kconv", other), 2,
                 "store: is the only copy");
  succeeds(fmt::format("kconv quantize {} store/mine.gguf", other));
  succeeds("kconv extract k2 store --consume-source");
}

TEST_F(OnlyCopy, ASourceIsConsumedByOneJobAtATime) {
  WatchedFiles files;
  std::optional<Outcome> second;
  files.before = [&](std::string_view operation, const std::string&) {
    if (operation == "stream" && !second) second = typed("kconv dequant k2 b --consume-source");
  };
  EXPECT_EQ(consume(files, path("k2"), path("a.gguf"), to_gguf("a.gguf")).deleted_shards.size(), 3);
  EXPECT_THAT(second.value_or(Outcome{}).err, HasSubstr("another kconv is consuming it"));
}

TEST_F(OnlyCopy, AFolderThatAnotherRunFillsFirstIsNotWrittenOver) {
  const JobOptions job{
      .on_start = [&] { succeeds("kconv extract k2 first --out-experts new/far"); }};
  EXPECT_THAT(
      failure_of(
          ErrorKind::kResource,
          [&] { extract(path("k2"), path("second"), {.placement = {{path("new/far")}}}, job); }),
      HasSubstr("was filled by another kconv"));
  succeeds("kconv verify first");
}

TEST_F(OnlyCopy, ASmallFileThatChangesBeforeItIsCopiedIsNotCutShort) {
  write_file(path("k2/README.md"), "A model");
  const JobOptions job{.on_start = [&] { patch_file(path("k2/README.md"), 2, "better model"); }};
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { dequant(path("k2"), path("a"), {}, job); }),
              HasSubstr("README.md: changed while it was being read"));
  succeeds("kconv dequant k2 a --force");
  EXPECT_EQ(read_file(path("a/README.md")), "A better model");
}

TEST_F(OnlyCopy, ASourceOnADiskStaysIfTheOutputIsInMemory) {
  OddFiles files;
  write_file(path("memory/other"), "");
  consume(files, path("k2"), path("memory/a.gguf"), to_gguf("memory/a.gguf"));
  consume(files, path("k2"), path("store"), [&](const Checkpoint& from) {
    return plan_store(files, StoreSource(from), path("store"),
                      {.placement = {{path("store/experts"), path("memory/experts")}}});
  });
  expect_whole("k2");
}

TEST_F(OnlyCopy, OrIfTheJobCouldNotBeFinishedAfterARestart) {
  OddFiles files;
  write_file(path("memory"), "ffn_up=Q8_0");
  consume(files, path("k2"), path("a.gguf"), [&](const Checkpoint& from) {
    Plan plan = to_gguf("a.gguf")(from);
    plan.source.option_files.push_back(path("memory"));
    return plan;
  });
  expect_whole("k2");
}

TEST_F(OnlyCopy, ASourceStaysIfThePlanHasAWarning) {
  EXPECT_THAT(
      succeeds("kconv quantize k2 a.gguf --tensor-type 0.ffn_up=TQ1_0 --consume-source").err,
      HasSubstr("will keep"));
  EXPECT_THAT(typed("kconv quantize k2 b.gguf --tensor-type 0.ffn_up=IQ1_S --consume-source").err,
              AllOf(HasSubstr("imatrix"), Not(HasSubstr("will delete"))));
  expect_whole("k2");
}

TEST_F(OnlyCopy, Int8WeightsThatNoConfigDescribesStay) {
  const std::string file = path("model.int8.safetensors");
  write_tensors(file, {{"m.weight", {"I8", {1, 64}, std::string(64, '\x03')}},
                       {"m.scales", float_tensor(kF32, {1, 1}, std::vector<float>{2})}});
  EXPECT_THAT(succeeds("kconv dequant model.int8.safetensors a --consume-source").err,
              HasSubstr("may have been misread"));
  EXPECT_TRUE(exists(file));
}

TEST_F(OnlyCopy, AShardStaysForOneVectorOfAPartThatIsLeftOut) {
  const std::string source = copy_of("kimi-k3", "k3");
  RawTensors tensors = read_tensors(source + kFirst);
  tensors["vision_tower.extra.bias"] = noise_tensor({32});
  write_tensors(source + kFirst, tensors);
  EXPECT_THAT(succeeds("kconv extract k3 a --consume-source").err,
              HasSubstr("the output lacks its \"vision_tower.extra.bias\""));
  EXPECT_TRUE(exists(source + kFirst));
}

TEST_F(OnlyCopy, AShardStaysIfItHasWeightsThatTheOutputLacks) {
  copy_of("kimi-k3", "k3");
  EXPECT_THAT(succeeds("kconv extract k3 a --consume-source").err,
              HasSubstr("the output lacks its \"vision_tower."));
  EXPECT_TRUE(exists(path("k3/model-00003-of-000003.safetensors")));
  EXPECT_FALSE(exists(path("k3") + kFirst));
}

TEST_F(OnlyCopy, AnAdapterOutlastsItsBase) {
  const std::string source = copy_of("checkpoints/lora-beside-base/Saffron-Saffron-Chat", "tuned");
  replace_in_file(source + "/adapter_config.json", "\"base_model_name_or_path\"",
                  R"("base_model_name_or_path": "/nowhere", "peft_version")");
  succeeds("kconv quantize tuned a.gguf --type Q8_0 --consume-source");
  EXPECT_FALSE(exists(source + "/model.safetensors"));
  EXPECT_TRUE(exists(source + "/adapter_model.safetensors"));
  succeeds("kconv quantize tuned a.gguf --type Q8_0 --consume-source");
}

TEST_F(OnlyCopy, ASourceThatCannotBeDeletedMakesNoOnlyCopy) {
  OddFiles files;
  for (const std::string name : {"read-only", "sticky"}) {
    const std::string out = name + ".gguf";
    EXPECT_THAT(consume(files, copy_of("kimi-k2", name), path(out), to_gguf(out)).deleted_shards,
                IsEmpty());
    expect_whole(name);
    succeeds(fmt::format("kconv quantize k2 {} --force", out));
  }
}

TEST_F(OnlyCopy, NorDoesAJobThatWasKilledBeforeItsFirstDeletion) {
  WatchedFiles files;
  bool is_dead = false;
  files.before = [&](std::string_view operation, const std::string& where) {
    is_dead = is_dead || (operation == "remove" && where.ends_with(kFirst));
    if (is_dead) fail_resource("killed");
  };
  failure_of(ErrorKind::kResource,
             [&] { consume(files, path("k2"), path("a.gguf"), to_gguf("a.gguf")); });
  ASSERT_TRUE(read_consumer(system_files(), path("a.gguf.kconv.consumed")));
  succeeds("kconv quantize k2 a.gguf --force");
  EXPECT_FALSE(read_consumer(system_files(), path("a.gguf.kconv.consumed")));
}

TEST_F(OnlyCopy, ZerosAreNamedBeforeTheEndAndRecordedAndKeepEveryShard) {
  const std::string name = "model.layers.2.mlp.experts.3.up_proj.weight_scale";
  patch_tensor(path("k2"), name, std::string(4096, '\0'));
  std::vector<std::string> early;
  const JobOptions job{.on_warning = [&](const std::string& warning) {
    if (!exists(path("a.gguf"))) early.push_back(warning);
  }};
  quantize(path("k2"), path("a.gguf"), {}, job);
  const auto names_it = ElementsAre(HasSubstr(name + "\" is all zeros"));
  EXPECT_THAT(early, names_it);
  EXPECT_THAT(recorded_zeros(system_files(), path("a.gguf.kconv")), names_it);
  EXPECT_THAT(consume(system_files(), path("k2"), path("b.gguf"), to_gguf("b.gguf")).deleted_shards,
              IsEmpty());
}

TEST_F(OnlyCopy, TheLibraryChecksASourceThatKconvWrote) {
  dequant(path("k2"), path("own"), kSmallShards);
  quantize(path("own"), path("old.gguf"));
  patch_tensor(path("own"), "lm_head.weight", "a<a<");
  const Hashes before = hash_tree(path());
  EXPECT_THAT(
      failure_of(ErrorKind::kInput,
                 [&] { consume(system_files(), path("own"), path("a.gguf"), to_gguf("a.gguf")); }),
      HasSubstr("repair it before it is consumed"));
  EXPECT_EQ(hash_tree(path()), before);
  EXPECT_THAT(failure_of(ErrorKind::kInput,
                         [&] { quantize(path("own"), path("old.gguf"), {}, {.force = true}); }),
              HasSubstr("wrong checksum for \"lm_head.weight\""));
  EXPECT_THAT(hash_tree(path()), testing::IsSupersetOf(before));
}

TEST_F(OnlyCopy, AStoreGivesWayOnlyToACheckedSource) {
  const std::string expert = "model.layers.2.mlp.experts.9.up_proj.weight";
  const auto start_again = [&] {
    remove_path(path("new"));
    const std::string source = copy_of("kimi-k2", "new");
    patch_tensor(source, "model.layers.1.mlp.experts.0.up_proj.weight_packed", "tuned");
    return source;
  };
  succeeds("kconv extract k2 store");
  write_download_records(start_again());
  patch_tensor(path("new"), expert + "_packed", "damage");
  expect_no_replacement("run hf download OWNER/MODEL model-00003");
  expect_no_replacement("run hf download OWNER/MODEL model-00003", " --layers 1-1");
  patch_tensor(start_again(), "lm_head.weight", "\xC0\x7F");
  expect_no_replacement("holds NaN");
  expect_no_replacement("holds NaN", " --expert-range 0-1");
  patch_tensor(start_again(), expert + "_scale", "\xC0\x7F");
  expect_no_replacement("model-00003", " --out-meta meta");
  patch_tensor(start_again(), expert + "_scale", std::string(4096, '\0'));
  expect_no_replacement("is all zeros");
  succeeds("kconv extract new store --replace-in store/experts --force");
}

TEST_F(OnlyCopy, ExpertsAloneAreNotReplacedUnlessTheSpineCanFollow) {
  succeeds("kconv extract k2 store");
  const std::string line = "kconv extract --src new --replace-in store/experts";
  const std::string source = copy_of("kimi-k2", "new");
  patch_tensor(source, "model.layers.1.mlp.experts.0.up_proj.weight_packed", "tuned ");
  write_download_records(source);
  patch_tensor(source, "lm_head.weight", "damage");
  expect_refusal(line, 3, "does not have the hash");
  patch_tensor(source, "lm_head.weight", "\xC0\x7F");
  write_download_records(source);
  expect_refusal(line, 3, "NaN");
  remove_path(source + "/.cache");
  edit_tensors(source, [](RawTensors& tensors) {
    std::ranges::fill(tensors.at("lm_head.weight").bytes, '\0');
  });
  expect_refusal(line, 3, "is all zeros");
  remove_path(source + "/tiktoken.model");
  expect_refusal(line, 3, "tokenizer");
  succeeds("kconv verify store --source k2");
}

TEST_F(OnlyCopy, NoPartOfAStoreIsReplacedUnlessTheOthersCanBe) {
  const std::string parts = " --out-meta meta --out-resident resident --out-experts experts";
  succeeds("kconv extract --src k2" + parts);
  const std::string source = copy_of("kimi-k2", "new");
  patch_tensor(source, "lm_head.weight", "tuned ");
  patch_tensor(source, "model.layers.2.mlp.experts.9.up_proj.weight_scale", "\xC0\x7F");
  expect_refusal("kconv extract --src new --force" + parts, 3, "model-00003");
}

TEST_F(OnlyCopy, NoReportOrRecipeReplacesPartOfAModel) {
  copy_of("kimi-k2", "other");
  for (const std::string flag : {"--report ", "--save-recipe "}) {
    const std::string command = "kconv quantize k2 a.gguf --dry-run --force " + flag;
    expect_refusal(command + "other" + kFirst, 2, "part of a model");
    expect_refusal(command + "other/config.json", 2, "part of a model");
  }
  write_file(path("notes"), "Monday\n");
  succeeds("kconv quantize k2 a.gguf --dry-run --force --save-recipe notes");
  EXPECT_THAT(read_file(path("notes")), testing::StartsWith("^"));
}

TEST_F(OnlyCopy, NoSideFileTakesTheNameOfAnUnfinishedOne) {
  const std::string k3 = data_path("kimi-k3");
  succeeds("kconv extract " + k3 + " store");
  consume_until_gone(path("k2"), path("a"), to_gguf("a"), path("k2") + kFirst);
  ASSERT_FALSE(exists(path("a")));
  for (const std::string& line : {"quantize " + k3 + " b.gguf --dry-run --report",
                                  "quantize " + k3 + " b.gguf --dry-run --save-recipe",
                                  "extract " + k3 + " store --replace-in store/experts --done-file",
                                  std::string("verify store --write-crc-table")}) {
    expect_refusal("kconv " + line + " a", 2, "is the only copy");
  }
  consume(system_files(), path("k2"), path("a"), to_gguf("a"));
  succeeds("kconv verify a --checksums");
}

TEST_F(OnlyCopy, TheCheckCoversScalesThatAreCopiedAsBytes) {
  succeeds("kconv extract " + data_path("kimi-k3") + " store");
  patch_tensor(copy_of("kimi-k3", "new"),
               "language_model.model.layers.5.block_sparse_moe.experts.3.w1.weight_scale", "\xFF");
  expect_no_replacement("holds NaN");
}

TEST_F(OnlyCopy, VerifyDoesNotAdviseDeletingItsJournal) {
  consume_until_gone(path("k2"), path("a.gguf"), to_gguf("a.gguf"), path("k2") + kFirst);
  const Outcome outcome = typed("kconv verify a.gguf");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, AllOf(HasSubstr("keep that journal"), Not(HasSubstr("abandon"))));
}

TEST_F(OnlyCopy, AnyWriterCanAskWhetherAPathIsPartOfOne) {
  copy_of("kimi-k2", "second");
  succeeds("kconv extract k2 store --out-experts store/experts,far --consume-source");
  consume_until_gone(path("second"), path("a.gguf"), to_gguf("a.gguf"), path("second") + kFirst);
  link_file(path("store/spine.gguf"), path("link"), true);
  write_file(path("store/mine.gguf"), "an importance matrix");
  for (const char* name : {"store/spine.gguf", "link", "store/experts/L1-E0.bin", "far/L1-E1.bin",
                           "store.kconv", "store.kconv.consumed/consumer", "a.gguf",
                           "a-00001-of-00007.gguf", "a.gguf.kconv.journal"}) {
    EXPECT_THAT(
        failure_of(ErrorKind::kUsage, [&] { refuse_if_only_copy(system_files(), path(name)); }),
        HasSubstr("is the only copy"))
        << name;
  }
  for (const char* name : {"store/mine.gguf", "b.gguf", "new/folder/a.gguf"}) {
    EXPECT_NO_THROW(refuse_if_only_copy(system_files(), path(name))) << name;
  }
}

TEST_F(OnlyCopy, NothingReplacesTheRestOfItsSourceUntilItIsFinished) {
  dequant(path("k2"), path("usual"), kSmallShards);
  const std::string first = read_file(path("k2") + kFirst);
  dequant_until_gone(path("k2"), path("a"), kSmallShards, path("k2") + kFirst);
  write_file(path("k2") + kFirst, first);
  expect_refusal("kconv quantize k2 b.gguf --consume-source", 2, "is needed to finish");
  remove_path(path("k2") + kFirst);
  const std::string over_source = "kconv dequant " + data_path("kimi-k3") + " k2 --force";
  expect_refusal(over_source, 2, "is needed to finish");
  succeeds("kconv dequant k2 a --max-shard-size 1M");
  EXPECT_EQ(hash_tree(path("a")), hash_tree(path("usual")));
  EXPECT_THAT(list_tree(path("k2")), testing::Each(Not(HasSubstr(".needed"))));
  succeeds(over_source);
}

TEST_F(OnlyCopy, AnImatrixExcusesOneBitOnlyWhereItHasAnEntry) {
  write_file(path("text"), "A few words that are enough for two short chunks of a text to be cut.");
  succeeds("krun imatrix -m k2 -f text -c 4 -o i.gguf");
  EXPECT_THAT(succeeds("kconv quantize k2 a.gguf --type F16 --output-tensor-type IQ1_S --imatrix "
                       "i.gguf --consume-source")
                  .err,
              HasSubstr("no imatrix entry"));
  expect_whole("k2");
}

TEST_F(OnlyCopy, NorItsImportanceMatrixOrRecipe) {
  write_file(path("text"), "A few words that are enough for two short chunks of a text to be cut.");
  const std::string calibrate =
      "krun imatrix -m " + data_path("kimi-k2") + " -f text -c 4 -o i.gguf ";
  succeeds(calibrate + "--chunks 1");
  const Imatrix imatrix = read_imatrix(system_files(), path("i.gguf"));
  write_file(path("recipe"), "^output=Q8_0\n");
  const auto plan_from = [&](const Checkpoint& from) {
    Plan plan = to_gguf("a.gguf", {.imatrix = &imatrix})(from);
    plan.source.option_files = {path("recipe")};
    return plan;
  };
  consume_until_gone(path("k2"), path("a.gguf"), plan_from, path("k2") + kFirst);
  expect_refusal(
      "kconv quantize " + data_path("kimi-k2") + " b.gguf --dry-run --save-recipe recipe --force",
      2, "is needed to finish");
  expect_refusal(calibrate + "--chunks 2 --force", 2, "is needed to finish");
  remove_path(path("a.gguf.kconv.consumed"));
  succeeds(calibrate + "--chunks 2 --force");
}

TEST_F(OnlyCopy, ARunKeepsOutOthersWhateverTheirManifests) {
  WatchedFiles files;
  std::vector<std::string> others;
  std::vector<int> statuses;
  files.before = [&](std::string_view operation, const std::string&) {
    if (operation != "stream") return;
    for (const std::string& other : std::exchange(others, {})) {
      statuses.push_back(typed("kconv " + other + " --force").status);
    }
  };
  others = {"dequant k2 a --manifest two", "dequant k2 a"};
  dequant(path("k2"), path("a"), {}, {.manifest = path("one")}, files);
  others = {"quantize k2 b --split-max-tensors 8"};
  quantize(path("k2"), path("b.gguf"), {.splits = {.most_tensors = 8}}, {}, files);
  others = {"extract k2 other --out-experts far", "extract --src k2 --out-experts c/experts"};
  extract(path("k2"), path("c"), {.placement = {{path("c/experts"), path("far")}}}, {}, files);
  EXPECT_THAT(statuses, ElementsAre(4, 4, 4, 4, 4));
  EXPECT_THAT(list_tree(path()), testing::Each(Not(HasSubstr(".lock"))));
}

TEST_F(OnlyCopy, AGgufKeepsItsNameWhenItsSourceIsRenamed) {
  succeeds("kconv quantize k2 a.gguf --split-max-tensors 8 --part 1/2");
  move_path(path("k2"), path("renamed"));
  succeeds("kconv quantize renamed a.gguf --split-max-tensors 8");
  succeeds("kconv quantize renamed b.gguf");
  const auto name_in = [&](const std::string& file) {
    return ManifestReader(system_files(), path(file)).head().option("name");
  };
  EXPECT_NE(name_in("a.gguf.kconv"), name_in("b.gguf.kconv"));
  remove_path(path("b.gguf"));
  move_path(path("renamed"), path("k2"));
  succeeds("kconv quantize k2 b.gguf");
  EXPECT_EQ(name_in("a.gguf.kconv"), name_in("b.gguf.kconv"));
}

TEST_F(OnlyCopy, AStoreWithOutsideExpertsIsNotItsOwnNeighbour) {
  consume_until_gone(path("k2"), path("s"),
                     to_store("s", {.placement = {.out_folders = {path("e")}}}),
                     path("k2") + kFirst);
  succeeds("kconv extract k2 s --out-experts e --consume-source");
  succeeds("kconv verify s --checksums");
}

}  // namespace
}  // namespace kconv
