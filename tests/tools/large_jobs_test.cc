// Zeros in a source, --consume-source, --reuse and --part.
#include "tests/support/commands.h"
#include "tests/support/consuming.h"
#include "tests/support/downloads.h"
#include "tests/support/ggufs.h"
#include "tests/support/watched_files.h"

namespace kconv {
namespace {

class LargeJobs : public CommandTest<> {
 protected:
  LargeJobs() { copy_of("kimi-k2", "k2"); }

  static std::string shard(int number, const std::string& folder = "k2") {
    return fmt::format("{}/model-0000{}-of-000003.safetensors", folder, number);
  }
  bool is_same(const std::string& a, const std::string& b) const {
    return read_file(path(a)) == read_file(path(b));
  }

  // A router late in the last shard.
  void spoil_last_shard(std::string_view bytes) const {
    patch_tensor(path("k2"), "model.layers.2.mlp.gate.weight", bytes);
  }

  Outcome with(const std::string& variables, const std::string& part) const {
    return Process(
               {"kconv", "dequant", path("k2"), path("a"), "--dry-run", "--json", "--part", part},
               "export " + variables)
        .wait();
  }
};

TEST_F(LargeJobs, ZerosInTheSourceAreReportedByNameOnEveryRun) {
  EXPECT_EQ(succeeds("kconv quantize k2 clean.gguf --json").json()["warnings"].items().size(), 0);
  const std::string scales = "model.layers.1.mlp.experts.2.up_proj.weight_scale";
  patch_tensor(path("k2"), scales, std::string(4096, '\0'));
  patch_tensor(path("k2"), "lm_head.weight", "a<" + std::string(200000, '\0'));
  patch_tensor(path("k2"), "model.layers.1.mlp.gate.e_score_correction_bias",
               std::string(48, '\0'));
  for (const char* command :
       {"quantize k2 a.gguf", "quantize k2 a.gguf", "quantize k2 b.gguf --reuse a.gguf",
        "extract k2 c", "dequant k2 d"}) {
    EXPECT_THAT(succeeds(std::string("kconv ") + command).err,
                AllOf(HasSubstr(scales + "\" is all zeros"),
                      testing::ContainsRegex("lm_head.weight\" has 19.... bytes of zeros"),
                      Not(HasSubstr("bias"))))
        << command;
  }
  const std::string gptq = copy_of("encodings/gptq-v1-int4");
  edit_tensors(gptq, [](RawTensors& tensors) {
    std::ranges::fill(tensors.at("model.layers.0.mlp.down_proj.scales").bytes, 0);
  });
  EXPECT_THAT(succeeds("kconv dequant source e").err, HasSubstr("down_proj.scales\" is all zeros"));
}

TEST_F(LargeJobs, ZerosThatAConversionHidesAreRemembered) {
  const std::string codes = "model.layers.1.mlp.experts.2.up_proj.weight_packed";
  edit_tensors(path("k2"),
               [&](RawTensors& tensors) { std::ranges::fill(tensors.at(codes).bytes, 0); });
  succeeds("kconv dequant k2 bf");
  const auto names_it = HasSubstr(codes + "\" is all zeros");
  EXPECT_THAT(succeeds("kconv quantize bf a.gguf Q8_0").err, names_it);
  const Outcome split = succeeds("kconv split a.gguf b --split-max-tensors 20 --consume-source");
  EXPECT_THAT(split.err, names_it);
  succeeds("kconv verify a.gguf --checksums");
  const Outcome verdict = succeeds("kconv verify b --checksums");
  EXPECT_THAT(verdict.out + verdict.err, names_it);
}

// Splits have the same names with or without ".gguf".
TEST_F(LargeJobs, NoJobTakesUpAnothersTemporaries) {
  patch_tensor(copy_of("kimi-k2", "tuned"), "lm_head.weight", "a<a<");
  const std::string flags = " --split-max-tensors 15 --name m";
  for (const char* job : {"k2 p.gguf", "tuned p"}) {
    for (const int part : {1, 2}) {
      succeeds(fmt::format("kconv quantize {}{} --part {}/2", job, flags, part));
    }
  }
  succeeds("kconv quantize k2 p.gguf" + flags);
  succeeds("kconv verify p.gguf --source k2");
}

TEST_F(LargeJobs, ACopiedJobIsCheckedBeforeItGoesOn) {
  const std::string flags = "/p.gguf --split-max-tensors 1000 --part 1/1";
  succeeds("kconv quantize k2 a" + flags);
  for (const std::string& name : list_tree(path("a"))) {
    std::string bytes = read_file(path("a/" + name));
    if (name.ends_with(".gguf")) bytes[bytes.size() / 2] ^= 1;
    write_file(path("b/" + name), bytes);
  }
  succeeds("kconv quantize k2 b/p.gguf --split-max-tensors 1000");
  succeeds("kconv verify b/p.gguf --checksums");
}

TEST_F(LargeJobs, ConsumingListsWhatGoesAndLeavesTheOnlyCopyAlone) {
  succeeds("kconv quantize k2 usual.gguf Q8_0");
  const Hashes before = hash_tree(path());
  EXPECT_THAT(
      succeeds("kconv quantize k2 a.gguf Q8_0 --consume-source --dry-run").err,
      AllOf(HasSubstr("would delete " + shard(3)), HasSubstr("would lose the exact values of")));
  EXPECT_EQ(hash_tree(path()), before);
  EXPECT_EQ(succeeds("kconv quantize k2 a.gguf Q8_0 --consume-source --json")
                .json()["deleted_shards"]
                .items()
                .size(),
            3);
  EXPECT_FALSE(exists(path(shard(1))));
  EXPECT_TRUE(exists(path("k2/config.json")));
  EXPECT_TRUE(is_same("a.gguf", "usual.gguf"));
  EXPECT_THAT(succeeds("kconv quantize k2 a.gguf Q8_0").out, HasSubstr("already finished"));

  copy_of("kimi-k2", "again");
  expect_refusal("kconv quantize k2 a.gguf Q8_0 --force", 2, "is the only copy");
  expect_refusal("kconv quantize k2 a.gguf --type BF16", 2, "is the only copy");
  expect_refusal("kconv quantize again a.gguf Q4_0 --force --manifest other", 2,
                 "is the only copy");
  patch_tensor(path("again"), "lm_head.weight", "tuned");
  expect_refusal("kconv quantize again a.gguf Q8_0", 2, "is the only copy");
  remove_path(path("a.gguf"));
  expect_refusal("kconv quantize k2 a.gguf Q8_0", 3, "download that file again");
  expect_refusal("kconv quantize again b.gguf --consume-source --part 1/2", 2,
                 "cannot be used with --part");
  expect_refusal("kconv extract --src again --out-experts e --consume-source", 2,
                 "is for a whole store");
}

TEST_F(LargeJobs, ConsumingGoesOnOnceABadShardIsFetchedAgain) {
  succeeds("kconv dequant k2 usual --max-shard-size 1M");
  spoil_last_shard("\xFF\xFF\xFF\xFF");
  const Hashes before = hash_tree(path());
  EXPECT_EQ(typed("kconv dequant k2 a --max-shard-size 1M --consume-source").status, 3);
  EXPECT_EQ(hash_tree(path()), before);
  spoil_last_shard("bad<");
  patch_tensor(path("k2"), "model.layers.2.mlp.experts.0.down_proj.weight_packed", "also bad");
  dequant_until_gone(path("k2"), path("a"), {.max_shard_bytes = 1'000'000}, path(shard(2)));
  EXPECT_FALSE(exists(path(shard(1))));
  write_file(path(shard(3)), read_file(data_path(shard(3, "kimi-k2"))));
  EXPECT_THAT(succeeds("kconv dequant k2 a --max-shard-size 1M --consume-source").err,
              HasSubstr("is made again"));
  EXPECT_EQ(hash_tree(path("a")), hash_tree(path("usual")));
}

TEST_F(LargeJobs, ConsumingChecksTheDownloadFirstAndKeepsWhatItDoubts) {
  write_download_records(path("k2"));
  patch_tensor(path("k2"), "model.layers.2.mlp.experts.11.up_proj.weight_scale",
               std::string(4096, '\0'));
  const Outcome outcome = typed("kconv extract k2 a --consume-source");
  EXPECT_EQ(outcome.status, 3);
  EXPECT_THAT(outcome.err, HasSubstr("run hf download OWNER/MODEL model-00003"));
  EXPECT_TRUE(exists(path(shard(1))));

  remove_path(path("k2/.cache"));
  EXPECT_THAT(succeeds("kconv extract k2 a --consume-source").err, HasSubstr("shards are kept"));
  write_file(path(shard(3)), read_file(path(shard(3))));
  EXPECT_THAT(succeeds("kconv extract k2 a --consume-source").err, HasSubstr("shards are kept"));
  EXPECT_TRUE(exists(path(shard(1))));
  write_file(path(shard(3)), read_file(data_path(shard(3, "kimi-k2"))));
  succeeds("kconv verify a --source k2 --repair --force");
  succeeds("kconv extract k2 a --consume-source");
  succeeds("kconv verify a --source " + data_path("kimi-k2"));
  expect_refusal("kconv extract --src " + data_path("kimi-k2") + " --replace-in a/experts", 2,
                 "is the only copy");
}

TEST_F(LargeJobs, ConsumingSparesBlobsThatHaveOtherUses) {
  const std::string snapshot = add_to_cache(path("k2"), path("hub"), "org--name", kCommit);
  std::vector<std::string> blobs;
  for (const int number : {1, 2, 3}) {
    blobs.push_back(system_files().follow_links(shard(number, snapshot)));
  }
  link_file(blobs[0], path("hub/models--org--name/snapshots/other/x.safetensors"), true);
  link_file(blobs[1], path("hub/models--org--tuned/snapshots/main/inner/y"), true);
  patch_file(blobs[1], 1000000, "damage");
  EXPECT_EQ(typed("kconv quantize " + snapshot + " a.gguf --consume-source").status, 3);
  write_file(blobs[1], read_file(path(shard(2))));
  EXPECT_THAT(succeeds("kconv quantize " + snapshot + " a.gguf --consume-source").err,
              HasSubstr("x.safetensors uses it too"));
  EXPECT_THAT((std::array{exists(blobs[0]), exists(blobs[1]), exists(blobs[2])}),
              ElementsAre(true, true, false));
  EXPECT_FALSE(system_files().read_link(shard(3, snapshot)));

  move_path(path(shard(1)), path("elsewhere"));
  link_file(path("elsewhere"), path(shard(1)), true);
  EXPECT_THAT(succeeds("kconv quantize k2 b.gguf --consume-source").err,
              HasSubstr("may have other uses"));
  EXPECT_TRUE(exists(path(shard(1))));
}

TEST_F(LargeJobs, TheOnlyCopyIsGuardedUnderEveryNameAndStillChecked) {
  copy_of("kimi-k2", "second");
  copy_of("kimi-k2", "other");
  expect_refusal("kconv extract k2 a --layers 1 --consume-source", 2, "leave those out");
  succeeds("kconv extract k2 a --out-experts a/experts,far --consume-source");
  succeeds("kconv quantize second b.gguf --split-max-tensors 30 --consume-source");
  for (const char* command : {"extract other --replace-in far,a/experts",
                              "extract other c --out-experts a/experts --force",
                              "quantize other b --split-max-tensors 31 --force"}) {
    expect_refusal(std::string("kconv ") + command, 2, "is the only copy");
  }
  patch_file(path("b-00001-of-00002.gguf"), 1000000, "damage");
  EXPECT_EQ(typed("kconv verify b.gguf --source second").status, 1);
  EXPECT_EQ(typed("kconv verify b.gguf --source second --checksums --repair").status, 1);
  expect_refusal("kconv quantize second b.gguf --split-max-tensors 30", 2, "keep it");
  EXPECT_THAT(typed("kconv merge b.gguf c.gguf --consume-source").err,
              HasSubstr("repair it before it is consumed"));
  succeeds("kconv verify b.gguf --source other --repair");
}

TEST_F(LargeJobs, AForcedRepairDoesNotMakeTheOnlyCopyAnotherModel) {
  patch_tensor(copy_of("kimi-k2", "tuned"), "lm_head.weight", "a<a<");
  succeeds("kconv quantize k2 a.gguf --consume-source");
  const std::string original = read_file(path("a.gguf"));
  expect_refusal("kconv verify a.gguf --source tuned --repair --force", 2, "is the only copy");
  EXPECT_TRUE(read_file(path("a.gguf")) == original);
  patch_file(path("a.gguf"), 1000000, "damage");
  succeeds("kconv verify a.gguf --repair --force --source " + data_path("kimi-k2"));
  EXPECT_TRUE(read_file(path("a.gguf")) == original);
}

TEST_F(LargeJobs, AForcedRepairIsNotTakenForTheOldSource) {
  patch_tensor(copy_of("kimi-k2", "tuned"), "lm_head.weight", "a<a<");
  succeeds("kconv quantize k2 a.gguf");
  const std::string original = read_file(path("a.gguf"));
  succeeds("kconv verify a.gguf --source tuned --repair --force");
  succeeds("kconv quantize k2 b.gguf --reuse a.gguf");
  EXPECT_TRUE(read_file(path("b.gguf")) == original);
  expect_refusal("kconv quantize k2 a.gguf --consume-source", 2, "has changed since");
}

TEST_F(LargeJobs, ReuseCopiesJustWhatIsUnchangedAndUndamaged) {
  const auto reused = [&](const std::string& words) {
    succeeds("kconv quantize " + words + " fresh.gguf --force");
    const Json report =
        succeeds("kconv quantize " + words + " new.gguf --force --reuse old.gguf --json").json();
    EXPECT_TRUE(is_same("new.gguf", "fresh.gguf")) << words;
    return report["total_bytes"].count().value_or(0) - report["reused_bytes"].count().value_or(0);
  };
  succeeds("kconv quantize k2 old.gguf --type Q4_0");
  const uint64_t header = reused("k2 --type Q4_0");
  EXPECT_LT(header, 30000);
  const uint64_t weights = uint64_t{256} * 256;
  EXPECT_EQ(reused("k2 --type Q4_0 --tensor-type blk.1.ffn_up_shexp=Q8_0"),
            header + kQ8_0.bytes_for(weights));
  copy_of("kimi-k2", "tuned");
  patch_tensor(path("tuned"), "model.layers.1.mlp.experts.3.up_proj.weight_packed", "tuned");
  EXPECT_EQ(reused("tuned --type Q4_0"), header + kQ4_0.bytes_for(weights));
  write_imatrix(path("i.gguf"), {{"blk.1.ffn_up_shexp.weight", {std::vector<float>(256, 2), {1}}}});
  EXPECT_GT(reused("k2 --type Q4_0 --imatrix i.gguf"), header + kQ4_0.bytes_for(weights));
  patch_file(path("old.gguf"), 3000000, "damage");
  EXPECT_GT(reused("k2 --type Q4_0"), header);

  expect_refusal("kconv quantize k2 old.gguf --reuse old.gguf --force", 2,
                 "is the same file as the input");
  remove_path(path("old.gguf.kconv"));
  expect_refusal("kconv quantize k2 b.gguf --reuse old.gguf", 3, "leave out --reuse");
}

TEST_F(LargeJobs, PartsAtOnceAndAJoinGiveTheBytesOfOneRun) {
  succeeds("kconv dequant k2 usual --max-shard-size 1M");
  const auto words = [&](int part) {
    return std::vector<std::string>{"kconv",   "dequant",          path("k2"),
                                    path("a"), "--max-shard-size", "1M",
                                    "--json",  "--part",           fmt::format("{}/4", part)};
  };
  std::array<Process, 4> parts{Process(words(1)), Process(words(2)), Process(words(3)),
                               Process(words(4))};
  std::vector<uint64_t> shares;
  for (Process& part : parts) {
    shares.push_back(part.wait().json()["total_bytes"].count().value_or(0));
  }
  EXPECT_LT(std::ranges::max(shares) - std::ranges::min(shares), 1000000);
  EXPECT_THAT(list_tree(path("a")), testing::Each(testing::StartsWith(".kconv-tmp-")));
  EXPECT_THAT(typed("kconv verify a").out, HasSubstr("has 4 of its 4 parts begun"));
  expect_refusal("kconv dequant k2 a --max-shard-size 1M --part 1/3", 2, "a job in 4 parts, not 3");
  expect_refusal("kconv dequant k2 a --max-shard-size 2M --part 1/4 --force", 2, "other options");
  expect_refusal("kconv dequant k2 a", 2, "holds an unfinished job");

  const Json joined = succeeds("kconv dequant k2 a --max-shard-size 1M --json").json();
  EXPECT_EQ(joined["resumed_bytes"].count(), joined["total_bytes"].count());
  EXPECT_EQ(hash_tree(path("a")), hash_tree(path("usual")));
  succeeds("kconv verify a --checksums");
  EXPECT_THAT(succeeds("kconv dequant k2 a --max-shard-size 1M --part 2/4").out,
              HasSubstr("already finished"));
  EXPECT_THAT(list_tree(path()), testing::Each(Not(HasSubstr("journal"))));
}

TEST_F(LargeJobs, AJoinFillsWhatThePartsLeft) {
  succeeds("kconv extract k2 usual");
  succeeds("kconv extract k2 a --part 2/3");
  succeeds("kconv extract k2 a");
  EXPECT_EQ(hash_tree(path("a/experts")), hash_tree(path("usual/experts")));
  succeeds("kconv verify a --source k2");
}

TEST_F(LargeJobs, APartKeepsOutItselfAndAWholeRunButNoOtherPart) {
  WatchedFiles files;
  std::vector<int> statuses;
  files.before = [&](std::string_view operation, const std::string&) {
    if (operation != "stream" || !statuses.empty()) return;
    for (const char* flags : {"", " --part 1/2", " --part 2/2"}) {
      statuses.push_back(typed(std::string("kconv dequant k2 a") + flags).status);
    }
  };
  dequant(path("k2"), path("a"), {}, {.part = Part{1, 2}}, files);
  EXPECT_THAT(statuses, ElementsAre(4, 4, 0));
  statuses.clear();
  remove_path(path("a"));
  dequant(path("k2"), path("a"), {}, {}, files);
  EXPECT_THAT(statuses, ElementsAre(4, 4, 4));
}

TEST_F(LargeJobs, AutoTakesItsRankFromSlurmOrMpi) {
  const std::string array =
      "SLURM_ARRAY_TASK_ID=7 SLURM_ARRAY_TASK_MIN=3 SLURM_ARRAY_TASK_MAX=9 SLURM_ARRAY_TASK_STEP=2 "
      "SLURM_ARRAY_TASK_COUNT=4 ";
  for (const auto& [variables, part, parts] : std::vector<std::tuple<std::string, int, int>>{
           {"SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=5", 3, 5},
           {"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2",
            2, 2},
           {"PMI_RANK=0 PMI_SIZE=3", 1, 3},
           {array + "SLURM_PROCID=0 SLURM_NTASKS=8", 3, 4},
           {array + "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", 6, 8}}) {
    const Json report = with(variables, "auto").json();
    EXPECT_EQ(report["part"].count(), part) << variables;
    EXPECT_EQ(report["parts"].count(), parts) << variables;
  }
  EXPECT_THAT(with("SLURM_PROCID=0 SLURM_NTASKS=8", "auto").err, HasSubstr("found no rank"));
  EXPECT_THAT(with(array + "SLURM_ARRAY_TASK_COUNT=3", "auto").err, HasSubstr("not evenly spaced"));
  for (const char* part : {"0/2", "3/2", "2", "1/0", "a/b"}) {
    EXPECT_EQ(with("A=1", part).status, 2) << part;
  }
}

}  // namespace
}  // namespace kconv
