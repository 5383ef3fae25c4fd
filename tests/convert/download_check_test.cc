// A download's own hashes are checked while it is converted.
#include <filesystem>

#include "convert/reuse.h"
#include "tests/convert/downloaded.h"

namespace kconv {
namespace {

TEST_F(Downloaded, ADamagedShardIsNamedAndTheSameCommandGoesOnOnceItIsWhole) {
  for (const auto& [command, out] :
       {std::pair{"quantize k2 a.gguf --split-max-tensors 30", "a.gguf"},
        {"dequant k2 b --max-shard-size 1M", "b"},
        {"quantize k2 c --type int4-g32", "c"},
        {"extract k2 d", "d"},
        {"extract --src k2 --out-experts e --layers 2", "e"}}) {
    damage();
    expect_named(command);
    EXPECT_NE(typed(fmt::format("kconv verify {}", out)).status, 0) << command;
    EXPECT_FALSE(exists(path(out) + "/L2-E3.bin") || exists(path(out) + "/spine.gguf"));
    fetch_again();
    succeeds(fmt::format("kconv {}", command));
  }
  succeeds("kconv dequant " + data_path("kimi-k2") + " clean --max-shard-size 1M");
  EXPECT_EQ(hash_tree(path("b")), hash_tree(path("clean")));
  EXPECT_EQ(read_file(path("e/L2-E3.bin")), read_file(path("d/experts/L2-E3.bin")));
  succeeds("kconv verify a.gguf --source k2");
  succeeds("kconv verify d --source k2");
}

TEST_F(Downloaded, ACachedRepositoryKeepsItsHashesUnderAnotherName) {
  add_to_cache(data_path("kimi-k2"), path("hub"), "o--m", kCommit);
  move_path(path("hub/models--o--m"), path("model"));
  const std::string snapshot = std::string("model/snapshots/") + kCommit;
  damage("damage", snapshot);
  expect_named("dequant " + snapshot + " a");
}

TEST_F(Downloaded, DamageThatIsANanGetsTheSameAnswer) {
  patch_tensor(path("k2"), "model.layers.2.mlp.gate.weight", "\xFF\xFF\xFF\xFF");
  expect_named("dequant k2 a --max-shard-size 1M");
}

TEST_F(Downloaded, SoDoesDamageThatWentIntoThePlan) {
  const std::string command = "quantize k2 a.gguf --output-tensor-type Q4_0 --split-max-tensors 8";
  patch_tensor(path("k2"), "model.norm.weight", "a<a<");
  expect_named(command);
  fetch_again();
  succeeds("kconv " + command);
  succeeds("kconv verify a.gguf --source k2");
}

TEST_F(Downloaded, PartsAndTheirJoinLeaveNoHole) {
  damage();
  const std::string command = "dequant k2 a --max-shard-size 1M";
  const auto part = [&](int number) {
    return typed(fmt::format("kconv {} --part {}/2", command, number)).status;
  };
  EXPECT_THAT((std::array{part(1), part(2)}), testing::UnorderedElementsAre(0, 3));
  expect_named(command);
  fetch_again();
  succeeds("kconv " + command);
  succeeds("kconv verify a --source k2");
}

TEST_F(Downloaded, WhatWasMadeWithoutTheRecordsIsNotTrusted) {
  damage();
  move_path(path("k2/.cache"), path("records"));
  succeeds("kconv quantize k2 old.gguf");
  WatchedFiles files;
  files.before = [](std::string_view operation, const std::string& where) {
    if (operation == "rename" && where.ends_with("/a.gguf")) fail_resource("killed");
  };
  failure_of(ErrorKind::kResource, [&] { quantize(path("k2"), path("a.gguf"), {}, {}, files); });
  move_path(path("records"), path("k2/.cache"));
  expect_named("quantize k2 old.gguf");
  expect_named("quantize k2 new.gguf --reuse old.gguf");
  expect_named("quantize k2 a.gguf");
}

TEST_F(Downloaded, ForceKeepsTheOldOutputFromADamagedShard) {
  succeeds("kconv dequant k2 a --max-shard-size 1M");
  const Hashes before = hash_tree(path("a"));
  damage();
  expect_named("dequant k2 a --max-shard-size 1M --force");
  EXPECT_THAT(hash_tree(path("a")), testing::IsSupersetOf(before));
}

TEST_F(Downloaded, AGgufIsCheckedInTheCacheAndThroughLinks) {
  succeeds("kconv quantize k2 made/m.gguf");
  remove_path(path("made/m.gguf.kconv"));
  const std::string snapshot = add_to_cache(path("made"), path("hub"), "org--name", kCommit);
  const std::string blob = system_files().follow_links(snapshot + "/m.gguf");
  link_file(snapshot + "/m.gguf", path("link.gguf"), true);
  succeeds("kconv split link.gguf good");
  patch_file(blob, 1'000'000, "damage");
  expect_named("split " + snapshot + "/m.gguf a", "m.gguf");
  expect_named("merge link.gguf b.gguf", "m.gguf");
  expect_named("quantize " + blob + " c.gguf --type COPY", "m.gguf");
}

TEST_F(Downloaded, AnEditedConfigConvertsButIsNotConsumed) {
  write_file(path("k2/config.json"), read_file(path("k2/config.json")) + "\n");
  EXPECT_THAT(succeeds("kconv quantize k2 a.gguf --consume-source").err,
              AllOf(HasSubstr("config.json: does not have the hash"), HasSubstr("will keep")));
  EXPECT_TRUE(exists(path("k2/") + kShard));
}

// huggingface_hub leaves no list of a revision's files when it fetches one file at a time.
TEST_F(Downloaded, ShardsThatMayBeOfTwoRevisionsAreNamedAndNotConsumed) {
  const auto update = [&](const std::string& name) {
    const std::string record = path("k2/.cache/huggingface/download/" + name + ".metadata");
    const std::string old = read_file(record);
    const size_t start = old.find('\n');
    write_file(record, std::string(40, '2') + old.substr(start, old.find('\n', start + 1) - start) +
                           "\n1800000000.5\n");
  };
  const auto warns = HasSubstr("is from an earlier revision than other files");
  update("config.json");
  EXPECT_THAT(succeeds("kconv quantize k2 a.gguf").err, testing::Not(warns));
  update(kShard);
  EXPECT_THAT(succeeds("kconv quantize k2 b.gguf --consume-source").err,
              AllOf(warns, HasSubstr("will keep")));
  EXPECT_TRUE(exists(path("k2/") + kShard));
  EXPECT_THAT(succeeds("kconv verify b.gguf --source k2").out, warns);
  EXPECT_THAT(succeeds("krun -m k2 -p Hi -n 1").err, warns);

  succeeds("kconv extract " + data_path("kimi-k2") + " store");
  const Outcome refusal = typed("kconv extract k2 store --replace-in store/experts");
  EXPECT_EQ(refusal.status, 3);
  EXPECT_THAT(refusal.err, AllOf(warns, HasSubstr("add --force")));
  succeeds("kconv verify store --checksums");
  succeeds("kconv extract k2 store --replace-in store/experts --force");
}

TEST_F(Downloaded, AModulesWeightsAreNotTakenToBeEdited) {
  const std::string source = copy_of("kimi-k2", "embedder");
  write_file(source + "/modules.json", R"([{"path": "2_Dense"}])");
  write_file(source + "/2_Dense/model.safetensors", "weights");
  write_download_records(source);
  succeeds("kconv dequant embedder good");
  write_file(source + "/2_Dense/model.safetensors", "damaged");
  expect_named("dequant embedder bad", "2_Dense/model.safetensors");
}

TEST_F(Downloaded, AnEditNamesDamageThatItWouldHide) {
  succeeds("kconv quantize k2 splits/m.gguf --no-tensor-first-split --split-max-tensors 1000");
  remove_path(path("splits/m.gguf.kconv"));
  write_download_records(path("splits"));
  const std::string first = "splits/m-00001-of-00002.gguf";
  const std::string command = "kconv edit " + first + " --override-kv general.name=str:mine";
  EXPECT_THAT(succeeds(command + " --dry-run").err, IsEmpty());
  replace_in_file(path(first), "general.name", "general.nbme");
  EXPECT_THAT(succeeds(command).err, HasSubstr("does not have the hash"));
}

TEST_F(Downloaded, ZerosThatAHashVouchesForAreNoConcern) {
  const std::string zeroed = copy_of("kimi-k2", "zeroed");
  patch_tensor(zeroed, "model.layers.2.mlp.experts.3.up_proj.weight_scale", std::string(4096, 0));
  write_download_records(zeroed);
  EXPECT_THAT(succeeds("kconv quantize zeroed a.gguf --consume-source").err,
              Not(HasSubstr("zeros")));
  EXPECT_FALSE(exists(zeroed + "/" + kShard));
  EXPECT_THAT(ManifestReader(system_files(), path("a.gguf.kconv")).head().zeros, IsEmpty());
}

TEST_F(Downloaded, TheCheckReadsLittleThatTheJobDoesNot) {
  int count = 0;
  const auto out = [&] { return path(fmt::format("out{}", ++count)); };
  for (const std::function<Plan(const Checkpoint&)>& plan_from :
       std::vector<std::function<Plan(const Checkpoint&)>>{
           [&](const Checkpoint& from) { return plan_quantize(Weights(from), out(), {}); },
           [&](const Checkpoint& from) {
             return plan_dequant(Weights(from), out(), {.max_shard_bytes = kMiB});
           },
           [&](const Checkpoint& from) {
             return plan_store(system_files(), StoreSource(from), out(), {});
           }}) {
    const uint64_t unchecked = bytes_read(data_path("kimi-k2"), plan_from);
    EXPECT_LT(bytes_read(path("k2"), plan_from), unchecked + unchecked / 20) << count;
  }
}

TEST_F(Downloaded, AShardThatHasPassedIsNotReadForItsHashAgain) {
  const auto plan_from = [&](const Checkpoint& from) {
    return plan_quantize(Weights(from), path("a.gguf"), {});
  };
  const uint64_t whole = bytes_read(path("k2"), plan_from);
  EXPECT_LT(bytes_read(path("k2"), plan_from), whole / 20);
  EXPECT_LT(bytes_read(path("k2"),
                       [&](const Checkpoint& from) {
                         Plan plan = plan_quantize(Weights(from), path("b.gguf"), {});
                         add_reuse(system_files(), path("a.gguf"), plan);
                         return plan;
                       }),
            whole / 20);
}

TEST_F(Downloaded, APartOfTheModelThatWasNeverFetchedIsRefused) {
  const std::string commit(40, 'a');
  const std::string model = " hub/models--org--name";
  add_to_cache(path("k2"), path("hub"), "org--name", commit);
  const auto publish = [&](const std::string& name) {
    write_file(path(fmt::format("hub/models--org--name/trees/{}.json", commit)),
               fmt::format(R"({{"files": {{"{1}": {{"blob_id": "{0}"}},
                                           "README.md": {{"blob_id": "{0}"}}}}}})",
                           commit, name));
  };
  // transformers fetches none of these for such a model.
  for (const std::string name : {"modeling_extra.py", "quantize_config.json"}) {
    publish(name);
    EXPECT_THAT(succeeds("kconv dequant" + model + " a").err, HasSubstr(name));
  }
  for (const std::string name : {"adapter_model.safetensors", "added_tokens.json"}) {
    publish(name);
    for (const auto& [command, status] :
         std::map<std::string, int>{{"kconv dequant" + model + " b", 3},
                                    {"krun -p Hi -n 1 -m" + model, 3},
                                    {"kconv verify a --source" + model, 1},
                                    {"kconv verify --checksums" + model, 1}}) {
      const Outcome outcome = typed(command);
      EXPECT_EQ(outcome.status, status) << command;
      EXPECT_THAT(outcome.out + outcome.err,
                  HasSubstr(fmt::format("hf download org/name {} --revision", name)));
    }
  }
  EXPECT_FALSE(std::filesystem::exists(path("b")));
}

TEST_F(Downloaded, ATemplateIsNeededInOneFormAndTheConfigAlways) {
  const std::string folder = copy_of("checkpoints/eos-list/Badger-Tundra-Chat", "eos-list");
  const std::string config = read_file(folder + "/config.json");
  const auto publish = [&](const std::string& name) {
    write_download_records(folder);
    write_file(fmt::format("{}/.cache/huggingface/trees/{}.json", folder, kCommit),
               fmt::format(R"({{"files": {{"{}": {{"blob_id": "{}"}}}}}})", name, kCommit));
  };
  remove_path(folder + "/config.json");
  publish("config.json");
  expect_refusal("kconv dequant eos-list a", 3, "config.json: is part of this model");
  write_file(folder + "/config.json", config);
  write_file(folder + "/tokenizer_config.json", "{}");
  remove_path(folder + "/.cache");
  publish("chat_template.json");
  expect_refusal("kconv dequant eos-list a", 3, "chat_template.json: is part of this model");
  write_file(folder + "/chat_template.jinja", "{{ messages }}");
  EXPECT_THAT(succeeds("kconv dequant eos-list a").err, Not(HasSubstr("chat_template.json")));
}

// huggingface_hub lists the new revision, and then the small files are the first to arrive.
TEST_F(Downloaded, ANewConfigBesideOldWeightsIsRefused) {
  const std::string folder = copy_of("checkpoints/eos-list/Badger-Tundra-Chat", "eos-list");
  write_download_records(folder);
  const std::string records = folder + "/.cache/huggingface";
  const std::string later(40, 'b');
  const auto hash_of_file = [&](const std::string& name) {
    return sha256(bytes_of(read_file(folder + "/" + name)));
  };
  const auto publish = [&](const std::string& weights_hash) {
    std::string entries =
        fmt::format(R"("model.safetensors": {{"lfs_sha256": "{}"}})", weights_hash);
    for (const std::string& name : list_tree(folder)) {
      if (name.starts_with('.') || !name.ends_with(".json")) continue;
      entries += fmt::format(R"(, "{}": {{"lfs_sha256": "{}"}})", name, hash_of_file(name));
      write_file(fmt::format("{}/download/{}.metadata", records, name),
                 fmt::format("{}\n{}\n1800000000\n", later, hash_of_file(name)));
    }
    write_file(fmt::format("{}/trees/{}.json", records, later), R"({"files": {)" + entries + "}}");
  };
  replace_in_file(folder + "/config.json", "{", R"({"revised": 1, )");
  publish(hash_of_file("model.safetensors"));
  EXPECT_THAT(succeeds("kconv dequant eos-list a").err, Not(HasSubstr("warning")));

  publish(std::string(64, 'c'));
  for (const auto& [command, status] :
       std::map<std::string, int>{{"kconv dequant eos-list b", 3},
                                  {"krun -p Hi -n 1 -m eos-list", 3},
                                  {"kconv verify a --source eos-list", 1},
                                  {"kconv verify eos-list --checksums", 1}}) {
    const Outcome outcome = typed(command);
    EXPECT_EQ(outcome.status, status) << command;
    EXPECT_THAT(outcome.out + outcome.err,
                HasSubstr("MODEL model.safetensors --revision " + later));
  }
  remove_path(records + "/trees");
  EXPECT_THAT(succeeds("kconv dequant eos-list b").err, HasSubstr("is from an earlier revision"));
}

TEST_F(Downloaded, AFileThatKconvReplacedIsNotADamagedDownload) {
  succeeds("kconv quantize k2 g/m.gguf");
  remove_path(path("g/m.gguf.kconv"));
  write_download_records(path("g"));
  succeeds("kconv quantize k2 g/m.gguf --type Q8_0 --force");
  succeeds("krun -m g/m.gguf -p Hi -n 1");
  succeeds("kconv split g/m.gguf parts.gguf --split-max-size 1M");
}

TEST_F(Downloaded, AStoresExpertsAreCheckedByTheirOwnHashes) {
  succeeds("kconv extract k2 store");
  remove_path(path("store.kconv"));
  write_download_records(path("store"));
  succeeds("kconv verify store --checksums");
  succeeds("krun -m store -p Hi -n 1");
  const std::string expert = path("store/experts/L1-E0.bin");
  write_file(expert, read_file(expert).replace(0, 6, "damage"));
  EXPECT_EQ(typed("kconv verify store --checksums").status, 1);
  expect_refusal("krun -m store -p Hi -n 1", 3, "L1-E0.bin: does not have the hash");
}

TEST_F(Downloaded, NoStoreIsReplacedFromASourceWhoseTemplateFailsItsHash) {
  write_file(path("k2/chat_template.jinja"), "{{ messages }}");
  write_download_records(path("k2"));
  succeeds("kconv extract k2 store");
  const Hashes before = hash_tree(path("store"));
  write_file(path("k2/chat_template.jinja"), "{{ message }}");
  EXPECT_EQ(typed("kconv extract k2 store --replace-in store/experts").status, 3);
  EXPECT_EQ(hash_tree(path("store")), before);
  succeeds("kconv extract k2 store --replace-in store/experts --force");
}

TEST_F(Downloaded, RanksThatEndEarlyAreRefused) {
  const std::string ranks = copy_of("scribe", "s") + "/tiktoken.model";
  const std::string whole = read_file(ranks);
  for (const size_t end : {whole.size() / 2, whole.size() - 2}) {
    write_file(ranks, whole.substr(0, whole.rfind('\n', end) + 1));
    expect_refusal("kconv quantize s a.gguf", 3, "tiktoken.model: is cut short");
  }
}

TEST_F(Downloaded, AFileThatWasDeletedIsNamedAndKeepsTheSource) {
  remove_path(path("k2/tokenizer_config.json"));
  const Hashes before = hash_tree(path("k2"));
  EXPECT_THAT(succeeds("kconv dequant k2 b --consume-source").err,
              HasSubstr("tokenizer_config.json: is part of this model, but is missing"));
  EXPECT_EQ(hash_tree(path("k2")), before);
}

TEST_F(Downloaded, AnEmbeddingModelsDeletedFilesAreNamed) {
  write_file(path("k2/modules.json"), R"([{"path": "2_Dense"}])");
  for (const char* name : {"2_Dense/model.safetensors", "2_Dense/pytorch_model.bin"}) {
    write_file(path("k2/") + name, "weights");
  }
  write_download_records(path("k2"));
  remove_path(path("k2/2_Dense/pytorch_model.bin"));
  EXPECT_THAT(succeeds("kconv verify k2 --checksums").out, HasSubstr("k2: ok,"));
  for (const std::string name : {"2_Dense/model.safetensors", "modules.json"}) {
    remove_path(path("k2/" + name));
    const auto names_it = HasSubstr(name + ": is part of this model, but is missing");
    EXPECT_THAT(succeeds("kconv verify k2 --checksums").out, names_it);
    EXPECT_THAT(succeeds("kconv dequant k2 out --force").err, names_it);
  }
}

TEST_F(Downloaded, AbsentCodeVocabulariesAndProcessorsAreNamedButSpareFilesAreNot) {
  write_file(path("k2/modules.json"), R"([{"path": ""}, {"path": "pooling"}])");
  const std::vector<std::string> spare{"inference/generate.py", "2_Dense_256/config.json"};
  const std::vector<std::string> loaded{"modeling_deepseek.py",
                                        "preprocessor_config.json",
                                        "qwen.tiktoken",
                                        "spiece.model",
                                        "vocab.txt",
                                        "pooling/config.json"};
  for (const std::string& name : spare) write_file(path("k2/" + name), "{}");
  for (const std::string& name : loaded) write_file(path("k2/" + name), "{}");
  write_download_records(path("k2"));
  for (const std::string& name : spare) remove_path(path("k2/" + name));
  EXPECT_THAT(succeeds("kconv verify k2 --checksums").out, HasSubstr("k2: ok,"));

  for (const std::string& name : loaded) remove_path(path("k2/" + name));
  const Hashes before = hash_tree(path("k2"));
  const std::string verified = succeeds("kconv verify k2 --checksums").out;
  const std::string converted = succeeds("kconv dequant k2 out --consume-source").err;
  for (const std::string& name : loaded) {
    EXPECT_THAT(verified, HasSubstr(name + ": is part of this model, but is missing"));
    EXPECT_THAT(converted, HasSubstr(name + ": is part of this model, but is missing"));
  }
  EXPECT_EQ(hash_tree(path("k2")), before);

  write_file(path("k2/modules.json"), "[{");
  EXPECT_THAT(typed("kconv verify k2 --checksums").out,
              HasSubstr("modules.json: does not have the hash"));
}

TEST_F(Downloaded, TheRecordsOfAnOlderClientCount) {
  write_download_records(path("k2"));
  move_path(path("k2/.cache/huggingface"), path("k2/.huggingface"));
  replace_in_file(path("k2/config.json"), "{", "{ ");
  EXPECT_THAT(succeeds("kconv quantize k2 a.gguf").err, HasSubstr("does not have the hash"));
}

TEST_F(Downloaded, AnAdapterThatLacksItsPublishedTemplateIsRefused) {
  const std::string base =
      copy_of("checkpoints/lora-beside-base", "case") + "/Saffron-Saffron-Chat";
  write_file(path("tuned/adapter_config.json"), read_file(base + "/adapter_config.json"));
  move_path(base + "/adapter_model.safetensors", path("tuned/adapter_model.safetensors"));
  remove_path(base + "/adapter_config.json");
  replace_in_file(path("tuned/adapter_config.json"), "\"base_model_name_or_path\"",
                  fmt::format(R"("base_model_name_or_path": "{}", "peft_version")", base));
  write_download_records(path("tuned"));
  succeeds("kconv quantize tuned a.gguf");
  write_file(
      path(fmt::format("tuned/.cache/huggingface/trees/{}.json", kCommit)),
      fmt::format(R"({{"files": {{"chat_template.jinja": {{"blob_id": "{}"}}}}}})", kCommit));
  expect_refusal("kconv quantize tuned b.gguf", 3, "chat_template.jinja: is part of this model");
  EXPECT_EQ(typed("krun -m tuned -p Hi -n 1").status, 3);
}

TEST_F(Downloaded, NoRecipeIsChosenFromADamagedShard) {
  write_download_records(path("k2"));
  const std::string line = "kconv quantize k2 a.gguf --target-bpw 6 --dry-run --save-recipe ";
  succeeds(line + "whole");
  patch_tensor(path("k2"), "lm_head.weight", "damage");
  expect_refusal(line + "damaged", 3, "does not have the hash");
  expect_refusal("kconv quantize k2 a.gguf --target-bpw 6 --dry-run --report r.html", 3,
                 "the hash");
  expect_refusal("kconv quantize k2 a.gguf --name caf\xE9", 2, "UTF-8");
}

}  // namespace
}  // namespace kconv
