// The guarantees that hold for every stage.
#include "formats/io/path.h"
#include "formats/manifest.h"
#include "tests/support/files.h"
#include "tests/support/jobs.h"
#include "tests/support/tensors.h"
#include "tests/support/watched_files.h"
#include "verify/verify.h"

namespace kconv {
namespace {

using namespace std::chrono_literals;

constexpr DequantOptions kThreeShards{.max_shard_bytes = 30'000};
constexpr DequantOptions kTwoShards{.max_shard_bytes = 50'000};

class Executor : public ScratchTest {
 protected:
  Executor() {
    write_source("source", 1);
    write_source("tuned", 2);
  }

  void write_source(const std::string& name, uint32_t seed) const {
    write_file(path(name + "/config.json"), "{}");
    write_tensors(path(name + "/model.safetensors"), {{"a", noise_tensor({100, 100}, seed)},
                                                      {"b", noise_tensor({100, 101}, seed)},
                                                      {"c", noise_tensor({100, 102}, seed)}});
  }

  JobReport convert(const JobOptions& job = {}, const DequantOptions& options = kThreeShards,
                    const std::string& source = "source") {
    return dequant(path(source), path("work/out"), options, job, files_);
  }

  Hashes unbroken(const DequantOptions& options = kThreeShards,
                  const std::string& source = "source") const {
    dequant(path(source), path("unbroken"), options, {.force = true});
    return hash_tree(path("unbroken"));
  }

  // What a loader could see.
  Hashes published() const {
    Hashes hashes = exists(path("work/out")) ? hash_tree(path("work/out")) : Hashes();
    std::erase_if(hashes,
                  [](const auto& entry) { return entry.first.starts_with(kTemporaryPrefix); });
    return hashes;
  }

  void expect_finished(const Hashes& expected) const {
    EXPECT_EQ(hash_tree(path("work/out")), expected);
    EXPECT_EQ(list_tree(path("work")).size(), expected.size() + 1);
    EXPECT_THAT(verify_artifact(system_files(), path("work/out"), {.checksums = true}).problems,
                IsEmpty());
  }

  // Runs `job` with every change to the disk failing from number `first` on, as if the process had
  // died there. False if the job ends before that.
  bool dies_at(size_t first, const std::function<void()>& job) {
    size_t count = 0;
    files_.before = [&](std::string_view, const std::string&) {
      if (count++ >= first) fail_resource("dead");
    };
    try {
      job();
    } catch (const Error& error) {
      EXPECT_STREQ(error.what(), "dead");
    }
    files_.before = nullptr;
    return count > first;
  }

  void fail_on(std::string_view operation, const std::string& path_part, size_t spared = 0) {
    files_.before = [=](std::string_view actual, const std::string& where) mutable {
      if (actual == operation && where.find(path_part) != std::string::npos && spared-- == 0) {
        fail_resource("fault");
      }
    };
  }

  std::string usage_error(const JobOptions& job = {}, const DequantOptions& options = kThreeShards,
                          const std::string& source = "source") {
    const Hashes before = hash_tree(path());
    std::string message = failure_of(ErrorKind::kUsage, [&] { convert(job, options, source); });
    EXPECT_EQ(hash_tree(path()), before);
    return message;
  }

  WatchedFiles files_;
};

TEST_F(Executor, ResumesFromDeathAtEveryStep) {
  const Hashes expected = unbroken();
  size_t step = 0;
  for (; dies_at(step, [&] { convert(); }); ++step) {
    SCOPED_TRACE(step);
    const Hashes visible = published();
    EXPECT_THAT(visible, testing::IsSubsetOf(expected));
    if (visible.contains(std::string(kIndexName))) {
      EXPECT_EQ(visible, expected);
    }
    convert();
    expect_finished(expected);
    remove_path(path("work"));
  }
  EXPECT_GT(step, 30);
}

TEST_F(Executor, NeverLetsOldAndNewLoadAsAMixture) {
  const Hashes old_set = unbroken();
  for (const DequantOptions& options : {kThreeShards, kTwoShards}) {
    const Hashes new_set = unbroken(options, "tuned");
    for (size_t step = 0;; ++step) {
      SCOPED_TRACE(step);
      remove_path(path("work"));
      convert();
      if (!dies_at(step, [&] { convert({.force = true}, options, "tuned"); })) break;
      const Hashes visible = published();
      EXPECT_TRUE(!visible.contains(std::string(kIndexName)) || visible == old_set ||
                  visible == new_set);
      // Once the old set has been touched, the new one is whole and nothing is left to compute.
      const JobReport report = convert({.force = true}, options, "tuned");
      if (visible != old_set && visible != new_set) {
        EXPECT_EQ(report.resumed_bytes, report.total_bytes);
      }
      expect_finished(new_set);
    }
  }
}

TEST_F(Executor, SyncsDataBeforeRecordingItAndRecordsBeforeRenaming) {
  std::vector<std::string> steps;
  files_.before = [&](std::string_view operation, const std::string& where) {
    if (where.find("a.gguf") != std::string::npos && !where.ends_with(".lock")) {
      steps.push_back(fmt::format("{} {}", operation, file_name(where)));
    }
  };
  quantize(data_path("kimi-k2"), path("a.gguf"), {}, {.commit_interval = 1h}, files_);
  steps.erase(steps.begin(), std::ranges::find(steps, "sync .kconv-tmp-a.gguf"));
  // The journal is still known here by the name that it was opened under.
  const std::string journal = " .kconv-tmp-a.gguf.kconv.journal";
  ASSERT_GT(steps.size(), 4);
  EXPECT_THAT(std::span(steps).first(4), ElementsAre("sync .kconv-tmp-a.gguf", "write" + journal,
                                                     "sync" + journal, "rename a.gguf"));
  EXPECT_THAT(std::span(steps).last(3),
              ElementsAre("sync .kconv-tmp-a.gguf.kconv", "rename a.gguf.kconv",
                          "remove a.gguf.kconv.journal"));
}

TEST_F(Executor, ResumesInsideALargeFileWithoutRewritingIt) {
  write_tensors(path("source/model.safetensors"), {{"large", noise_tensor({5001, 4097})}});
  size_t writes = 0;
  const auto count_writes = [&](std::string_view operation, const std::string&) {
    writes += operation == "stream" ? 1 : 0;
  };
  files_.before = count_writes;
  convert({}, {});
  const Hashes expected = hash_tree(path("work/out"));
  const size_t all_writes = std::exchange(writes, 0);
  remove_path(path("work"));

  files_.before = [&](std::string_view operation, const std::string& where) {
    if (operation == "stream" && writes == 3) fail_resource("{}: no space left", where);
    count_writes(operation, where);
  };
  EXPECT_THAT(failure_of(ErrorKind::kResource, [&] { convert({}, {}); }),
              HasSubstr("no space left"));
  files_.before = count_writes;
  EXPECT_GT(convert({}, {}).resumed_bytes, 0);
  EXPECT_EQ(writes, all_writes);
  expect_finished(expected);
}

TEST_F(Executor, TrustsNothingAfterAFailedSync) {
  fail_on("sync", "model-00001");
  failure_of(ErrorKind::kResource, [&] { convert({.commit_interval = 1h}); });
  EXPECT_EQ(convert().resumed_bytes, 0);
  expect_finished(unbroken());
}

TEST_F(Executor, StopsWhenAskedAndKeepsWhatIsDone) {
  std::atomic<bool> stop = false;
  files_.before = [&](std::string_view operation, const std::string&) {
    stop = stop || operation == "stream";
  };
  const JobOptions job{.supervision = {.stop = &stop}};
  failure_of(ErrorKind::kInterrupted,
             [&] { extract(data_path("kimi-k3"), path("store"), {}, job, files_); });
  EXPECT_GT(extract(data_path("kimi-k3"), path("store")).resumed_bytes, 0);
}

TEST_F(Executor, StopsWithinABatchThatIsBeingEncoded) {
  // Stops the job from within its first chunk.
  class Stopping final : public Tensor {
   public:
    Stopping() : Tensor({1024, 4096}) {}
    const Codec& exact_codec() const override { return kF32; }
    bool yields(const Codec& codec) const override { return codec == kF32; }
    void list_reads(const Tile&, std::vector<Extent>&) const override {}
    void read(const Tile& tile, const Codec&, ReadContext&, MutableBytes out) const override {
      std::ranges::fill(out, 0);
      weights_read += tile.weights();
      stop = true;
    }
    std::string describe(const Tile&) const override { return ""; }
    std::string origin(uint64_t) const override { return ""; }

    mutable std::atomic<bool> stop = false;
    mutable std::atomic<uint64_t> weights_read = 0;
  };
  const Checkpoint source(files_, path("source"));
  const auto tensor = std::make_shared<Stopping>();
  Plan plan{.stage = "quantize", .source = {.checkpoint = &source}, .artifact = path("a")};
  plan.add_file("a");
  plan.add_tensor({"t", tensor, &kQ4_K});
  ASSERT_EQ(plan.pieces.size(), 1);
  failure_of(ErrorKind::kInterrupted, [&] {
    run_job(files_, plan, {.threads = 2, .supervision = {.stop = &tensor->stop}});
  });
  EXPECT_LE(tensor->weights_read, tensor->whole().weights() / 16);
}

TEST_F(Executor, GivesTheSameBytesWithAnyThreadsAndMemory) {
  const QuantizeOptions options{.types = {.mix = &mix_named("Q4_K_M")}};
  const JobReport first = quantize(data_path("kimi-k2"), path("a.gguf"), options, {.threads = 7});
  quantize(copy_of("kimi-k2", "kimi-k2"), path("b.gguf"), options,
           {.threads = 1, .max_memory_bytes = first.minimum_memory_bytes + 512 * kMiB});
  EXPECT_TRUE(read_file(path("a.gguf")) == read_file(path("b.gguf")));
  EXPECT_EQ(ManifestReader(files_, path("a.gguf.kconv")).head().plan,
            ManifestReader(files_, path("b.gguf.kconv")).head().plan);
}

TEST_F(Executor, RecordsTheHashOfEachPiecesSourceBytes) {
  quantize(data_path("kimi-k2"), path("a.gguf"));
  const RawTensors source = read_tensors(data_path("kimi-k2"));
  const std::string module = "model.layers.2.mlp.experts.10.up_proj.weight";
  std::map<std::string, std::vector<Hash>> hashes;
  ManifestReader(files_, path("a.gguf.kconv")).for_each_piece([&](const ManifestPiece& piece) {
    hashes[piece.tensor].push_back(piece.digest.source);
  });
  EXPECT_EQ(
      hashes["blk.2.ffn_up_exps.weight"].at(10),
      hash_of(bytes_of(source.at(module + "_packed").bytes + source.at(module + "_scale").bytes +
                       source.at(module + "_shape").bytes)));
  EXPECT_THAT(hashes["output.weight"],
              ElementsAre(hash_of(bytes_of(source.at("lm_head.weight").bytes))));
}

TEST_F(Executor, DoesNothingOverFinishedOutput) {
  convert();
  files_.before = [](std::string_view operation, const std::string& where) {
    EXPECT_TRUE(
        operation == "sync_directory" ||
        (operation == "remove" && (where.ends_with(".journal") || where.ends_with(".lock"))))
        << operation << " " << where;
  };
  EXPECT_TRUE(convert().was_finished);
}

TEST_F(Executor, DryRunChangesNothingAndGivesExactSizes) {
  const JobReport planned = convert({.is_dry_run = true});
  EXPECT_FALSE(exists(path("work")));
  convert();
  uint64_t total = 0;
  for (const std::string& name : list_tree(path("work/out"))) {
    total += read_file(path("work/out/" + name)).size();
  }
  EXPECT_EQ(planned.total_bytes, total);
  EXPECT_GE(planned.needed_bytes, total + read_file(path("work/out.kconv")).size());
}

TEST_F(Executor, RewritesOnlyAMissingFile) {
  convert();
  const std::string shard = path("work/out/model-00002-of-00003.safetensors");
  const uint64_t size = read_file(shard).size();
  truncate_file(shard, 5);
  EXPECT_THAT(usage_error(), HasSubstr("delete it and run this again"));
  remove_path(shard);
  const JobReport report = convert();
  EXPECT_EQ(report.total_bytes - report.resumed_bytes, size);
  expect_finished(unbroken());
}

TEST_F(Executor, ForceMendsDamageThatSizesDoNotShow) {
  convert();
  patch_file(path("work/out/model-00002-of-00003.safetensors"), 999, "damage");
  convert({.force = true});
  expect_finished(unbroken());
}

TEST_F(Executor, KnowsACopyOfTheSourceFromAFineTune) {
  convert();
  write_source("copy", 1);
  const JobReport report = convert({}, kThreeShards, "copy");
  EXPECT_EQ(report.resumed_bytes, report.total_bytes);
  EXPECT_THAT(usage_error({}, kThreeShards, "tuned"), HasSubstr("has changed since"));
  convert({.force = true}, kThreeShards, "tuned");
  expect_finished(unbroken(kThreeShards, "tuned"));
}

TEST_F(Executor, RefusesAnotherPlanWithoutForce) {
  fail_on("rename", "model-00003");
  failure_of(ErrorKind::kResource, [&] { convert(); });
  EXPECT_THAT(usage_error({}, kTwoShards), HasSubstr("holds an unfinished job"));
  convert({.force = true}, kTwoShards);
  expect_finished(unbroken(kTwoShards));
  EXPECT_THAT(usage_error(), HasSubstr("made with other options"));
}

TEST_F(Executor, LeavesOtherPeoplesFilesAlone) {
  write_file(path("work/out/notes.txt"), "mine");
  for (const char* name : {"work/out/config.json", "work/out/model.safetensors"}) {
    write_file(path(name), "mine");
    EXPECT_THAT(usage_error(), HasSubstr(": already exists; add --force"));
  }
  convert({.force = true});
  EXPECT_EQ(read_file(path("work/out/notes.txt")), "mine");
  EXPECT_FALSE(exists(path("work/out/model.safetensors")));
}

TEST_F(Executor, NeverWritesOverAnInputUnderAnyName) {
  for (const char* name : {"out/config.json", "out/.kconv-tmp-config.json", "out/model.safetensors",
                           "out.kconv", "out.kconv.journal", ".kconv-tmp-out.kconv"}) {
    for (const bool is_symbolic : {false, true}) {
      link_file(path("source/model.safetensors"), path("work/") + name, is_symbolic);
      EXPECT_THAT(usage_error({.force = true}), HasSubstr("is the same file as the input")) << name;
      remove_path(path("work"));
    }
  }
  link_file(path("source"), path("work/out"), true);
  EXPECT_THAT(usage_error({.force = true}), HasSubstr("is the same file as the input"));
}

TEST_F(Executor, StopsIfTheSourceChangesUnderIt) {
  files_.before = [&](std::string_view operation, const std::string&) {
    if (operation == "reserve") patch_file(path("source/model.safetensors"), 5000, "12");
  };
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { convert(); }),
              HasSubstr("changed while it was being read"));
  EXPECT_THAT(published(), IsEmpty());
}

TEST_F(Executor, RefusesAJobThatDoesNotFitBeforeWriting) {
  files_.pretended_free_bytes = 50'000;
  EXPECT_THAT(failure_of(ErrorKind::kResource, [&] { convert(); }),
              HasSubstr("has only 50000 free"));
  EXPECT_THAT(list_tree(path("work")), IsEmpty());
  files_.pretends_read_only = true;
  EXPECT_THAT(failure_of(ErrorKind::kResource, [&] { convert(); }), HasSubstr("--manifest"));
}

TEST_F(Executor, KeepsTheManifestWhereItIsTold) {
  const std::string manifest = path("elsewhere/m");
  convert({.manifest = manifest});
  EXPECT_FALSE(exists(path("work/out.kconv")));
  EXPECT_EQ(ManifestReader(files_, manifest).head().artifact, "../work/out");
  EXPECT_TRUE(convert({.manifest = manifest}).was_finished);
  EXPECT_TRUE(verify_artifact(files_, path("work/out"), {.checksums = true, .manifest = manifest})
                  .problems.empty());
}

TEST_F(Executor, DoesNotShareTemporariesBetweenManifests) {
  fail_on("rename", "model-00001");
  failure_of(ErrorKind::kResource, [&] { convert({.commit_interval = 1h}); });
  fail_on("stream", "model-00001");
  failure_of(ErrorKind::kResource,
             [&] { convert({.manifest = path("m"), .commit_interval = 1h}); });
  files_.before = nullptr;
  convert({.force = true});
  EXPECT_EQ(published(), unbroken());
}

TEST_F(Executor, RefusesAManifestPathThatHasAnotherUse) {
  write_file(path("notes"), "mine");
  dequant(path("source"), path("other"), {}, {.manifest = path("m")});
  for (const char* name : {"notes", "work/out", "work", "new/", "work/out/config.json", "m"}) {
    EXPECT_THAT(usage_error({.force = true, .manifest = path(name)}),
                HasSubstr("name another file with --manifest"))
        << name;
  }
}

TEST_F(Executor, ReadsAFinishedFileThatWasTouched) {
  const std::string shard = "/model-00001-of-00003.safetensors";
  convert();
  patch_file(path("work/out") + shard, 0, "");
  const JobReport report = convert();
  EXPECT_EQ(report.resumed_bytes, report.total_bytes);
  EXPECT_TRUE(convert().was_finished);
  unbroken(kThreeShards, "tuned");
  move_path(path("unbroken") + shard, path("work/out") + shard);
  EXPECT_THAT(usage_error(), HasSubstr("has changed since it was written"));
}

TEST_F(Executor, IgnoresALogThatGrowsBesideTheSource) {
  write_file(path("source/log.txt"), "");
  files_.before = [&](std::string_view, const std::string&) {
    write_file(path("source/log.txt"), read_file(path("source/log.txt")) + ".");
  };
  convert();
  EXPECT_TRUE(convert().was_finished);
}

TEST_F(Executor, ForgetsAJobWhoseFilesWereDeleted) {
  fail_on("sync", "model-00001");
  failure_of(ErrorKind::kResource, [&] { convert(); });
  remove_path(path("work/out"));
  convert({}, kTwoShards);
  expect_finished(unbroken(kTwoShards));
}

TEST_F(Executor, NeverReplacesAnotherKindOfArtifact) {
  extract(data_path("kimi-k2"), path("work/out"));
  EXPECT_THAT(usage_error({.force = true}), HasSubstr("holds the output of \"kconv extract\""));
}

TEST_F(Executor, RemovesOldSplitsThatHaveNoManifest) {
  const std::string out = path("work/a.gguf");
  quantize(data_path("kimi-k2"), out, {.splits = {.most_bytes = 3'000'000}});
  remove_path(out + ".kconv");
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { quantize(data_path("kimi-k2"), out); }),
              HasSubstr("already exists"));
  EXPECT_EQ(quantize(data_path("kimi-k2"), out, {}, {.force = true}).removed_files.size(), 3);
  EXPECT_THAT(list_tree(path("work")), ElementsAre("a.gguf", "a.gguf.kconv"));
}

TEST_F(Executor, KeepsTemporariesOutOfAnExpertFolderUnlessItIsAMountPoint) {
  size_t inside = 0;
  files_.before = [&](std::string_view operation, const std::string& where) {
    inside += operation == "create" && where.find("/experts/") != std::string::npos ? 1 : 0;
  };
  extract(data_path("kimi-k2"), path("store"), {.layers = IndexRange{1, 1}}, {}, files_);
  EXPECT_EQ(inside, 0);
  files_.pretended_mount_point = path("store/experts");
  extract(data_path("kimi-k2"), path("store"), {}, {}, files_);
  EXPECT_EQ(inside, 12);
  EXPECT_EQ(list_tree(path("store/experts")).size(), 24);
}

TEST_F(Executor, RefusesToReplacePartOfAStore) {
  const std::string source = copy_of("kimi-k2", "k2");
  extract(source, path("store"));
  patch_tensor(source, "model.layers.2.mlp.experts.0.up_proj.weight_packed", "changed");
  EXPECT_THAT(
      failure_of(
          ErrorKind::kUsage,
          [&] { extract(source, path("store"), {.layers = IndexRange{1, 1}}, {.force = true}); }),
      HasSubstr("replace the whole store"));
}

}  // namespace
}  // namespace kconv
