// Downloads that are damaged or were stopped, and the healthy ones next to them.
#include "tests/support/commands.h"
#include "tests/support/downloads.h"
#include "tests/support/verdicts.h"

namespace kconv {
namespace {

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

TEST_F(FalsePass, ADamagedModuleOfADownloadMendsNothing) {
  const std::string source = copy_of("kimi-k2");
  const std::string weights = "/2_Dense/model.safetensors";
  write_file(source + "/modules.json", R"([{"path": "2_Dense"}])");
  write_file(source + weights, "weights");
  write_download_records(source);
  dequant(source, path("a"));
  write_file(source + weights, "damaged");
  EXPECT_THAT(problems("a", {.source = source, .repairs = true, .force = true}),
              ElementsAre("bad_checksum "));
  EXPECT_EQ(read_file(path("a") + weights), "weights");
}

TEST_F(FalsePass, ASourceThatFailsItsOwnManifestIsNamedAndMendsNothing) {
  const std::string source = path("bf16");
  dequant(data_path("kimi-k2"), source);
  quantize(source, path("before.gguf"));
  const std::string whole = read_file(path("before.gguf"));
  patch_tensor(source, "lm_head.weight", "a<a<");
  move_path(path("bf16.kconv"), path("aside"));
  quantize(source, path("after.gguf"));
  move_path(path("aside"), path("bf16.kconv"));
  for (const char* name : {"before.gguf", "after.gguf"}) {
    EXPECT_THAT(problems(name, {.source = source, .repairs = true, .force = true}),
                ElementsAre("bad_checksum lm_head.weight"));
  }
  EXPECT_TRUE(read_file(path("before.gguf")) == whole);
}

TEST_F(FalsePass, ASourcesConfigThatFailsItsHashIsNotPlainOk) {
  const std::string source = copy_of("kimi-k2");
  write_download_records(source);
  replace_in_file(source + "/config.json", "50000", "50001");
  quantize(source, path("a.gguf"));
  write_file(path("b.gguf"), read_file(path("a.gguf")));
  for (const char* name : {"a.gguf", "b.gguf"}) {
    EXPECT_THAT(problems(name, {.source = source}), IsEmpty());
    EXPECT_THAT(verdict(name, {.source = source}).warnings,
                ElementsAre(HasSubstr("config.json: does not have the hash")));
  }
}

TEST_F(FalsePass, ADownloadThatIsComparedWithASourceMustHaveItsOwnHashes) {
  const std::string source = data_path("kimi-k2");
  quantize(source, path("d/a.gguf"));
  remove_path(path("d/a.gguf.kconv"));
  write_download_records(path("d"));
  EXPECT_THAT(problems("d/a.gguf", {.source = source}), IsEmpty());
  const uint64_t at = middle_of("d/a.gguf", "output_norm.weight");
  patch_file(path("d/a.gguf"), at, "\x01");  // a float's lowest bit
  link_file(path("d/a.gguf"), path("link.gguf"), true);
  for (const auto& [name, options] :
       {std::pair("d/a.gguf", VerifyOptions{.source = source}),
        {"d/a.gguf", {.checksums = true, .source = source}},
        {"d/a.gguf", {.checksums = true, .source = source, .sample = 1}},
        {"link.gguf", {.checksums = true}},
        {"link.gguf", {.checksums = true, .source = source, .sample = 1}},
        {"link.gguf", {.source = source}},
        {"link.gguf", {.checksums = true, .source = source}}}) {
    EXPECT_THAT(problems(name, options), ElementsAre("bad_checksum "));
    EXPECT_THAT(verdict(name, options).download_command, HasSubstr("a.gguf --revision"));
  }
}

TEST_F(FalsePass, AFolderOfLinksHasTheHashesOfItsDownload) {
  const std::string folder = copy_of("kimi-k2", "d");
  const std::vector<std::string> names = list_tree(folder);
  write_download_records(folder);
  system_files().make_directories(path("links"));
  for (const std::string& name : names) link_file(path("d/" + name), path("links/" + name), true);
  EXPECT_THAT(problems("links", {.checksums = true}), IsEmpty());
  EXPECT_EQ(verdict("links", {.checksums = true}).file_count, names.size());

  replace_in_file(folder + "/config.json", "50000", "50001");
  EXPECT_THAT(problems("links", {.checksums = true}), ElementsAre("bad_checksum "));
  EXPECT_EQ(verdict("links", {.checksums = true}).download_command,
            verdict("d", {.checksums = true}).download_command);
}

TEST_F(FalsePass, ADownloadThatIsComparedWithASourceKeepsItsWarnings) {
  const std::string source = data_path("kimi-k2");
  const std::string folder = copy_of("kimi-k2", "d");
  write_download_records(folder);
  remove_path(folder + "/.cache/huggingface/download/config.json.metadata");
  EXPECT_THAT(verdict("d", {.checksums = true, .source = source}).warnings,
              ElementsAre(HasSubstr("config.json: has no record")));
}

TEST_F(FalsePass, AWholeDownloadThatCannotBeReadDoesNotPassASample) {
  const std::string source = data_path("kimi-k2");
  write_file(path("d/config.json"), read_file(source + "/config.json"));
  write_file(path("d/pytorch_model.bin"), "a pickle");
  write_download_records(path("d"));
  EXPECT_THAT(problems("d", {.checksums = true}), IsEmpty());
  for (const size_t sample : {0, 1}) {
    EXPECT_THAT(problems("d", {.checksums = true, .source = source, .sample = sample}),
                ElementsAre("malformed "));
  }
}

using EditedDownload = CommandTest<FalsePass>;

TEST_F(EditedDownload, IsASourceIfOnlyItsKeysChanged) {
  case_model("eos-list");
  succeeds("kconv quantize eos-list d/a.gguf --type F16 --no-tensor-first-split");
  remove_path(path("d/a.gguf.kconv"));
  write_download_records(path("d"));
  const std::string source = path("d/a-00001-of-00002.gguf");
  succeeds("kconv edit d/a.gguf --override-kv general.name=str:Other");
  succeeds("kconv quantize d/a.gguf b.gguf --type Q8_0");
  write_file(path("c.gguf"), read_file(path("b.gguf")));
  for (const char* name : {"b.gguf", "c.gguf"}) {
    EXPECT_THAT(problems(name, {.source = source}), IsEmpty());
    EXPECT_THAT(verdict(name, {.source = source}).warnings,
                ElementsAre(HasSubstr("00001-of-00002.gguf: does not have the hash")));
  }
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

// The names are those in transformers' trainer.py.
TEST_F(FalsePass, ATrainersStateIsNoWeights) {
  for (const std::string name : {"config.json", "training_args.bin", "checkpoint-9/optimizer.pt",
                                 "scheduler.pt", "scaler.pt", "rng_state_0.pth"}) {
    write_file(path("d/" + name), "{}");
  }
  write_download_records(path("d"));
  EXPECT_THAT(problems("d", {.checksums = true}), ElementsAre("missing "));
}

// transformers loads the single file, and save_pretrained leaves an earlier saving's index.
TEST_F(FalsePass, AStaleIndexBesideASingleFileNeedsNoShards) {
  const std::string folder = case_model("eos-list");
  write_file(folder + "/model.safetensors.index.json",
             R"({"weight_map": {"a": "model-00001-of-00002.safetensors"}})");
  write_download_records(folder);
  EXPECT_THAT(problems("eos-list", {.checksums = true}), IsEmpty());

  write_file(folder + "/model.safetensors.index.json",
             R"({"weight_map": {"a": "model.safetensors", "b": "model_mtp.safetensors"}})");
  remove_path(folder + "/.cache");
  write_download_records(folder);
  EXPECT_THAT(problems("eos-list", {.checksums = true}), ElementsAre("missing "));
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

}  // namespace
}  // namespace kconv
