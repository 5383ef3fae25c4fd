// The programs as users run them.
#include <csignal>
#include <thread>

#include "formats/gguf_metadata.h"
#include "formats/io/path.h"
#include "formats/journal.h"
#include "formats/json_writer.h"
#include "tests/support/files.h"
#include "tests/support/process.h"
#include "tests/support/tensors.h"
#include "tools/terminal/progress.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

TEST(Units, ParseSizesAsLlamaCppDoes) {
  for (const auto& [text, bytes] : std::map<std::string, uint64_t>{{"123", 123},
                                                                   {"48G", 48'000'000'000},
                                                                   {"48GB", 48'000'000'000},
                                                                   {"48GiB", 48 * kGiB},
                                                                   {"1.5k", 1500},
                                                                   {"2 MiB", 2 * kMiB},
                                                                   {"1T", 1'000'000'000'000}}) {
    EXPECT_EQ(parse_size(text), bytes) << text;
  }
  for (const char* text : {"", "G", "-1G", "0", "5X", "5iB", "1,5G", "nan", "99999999T"}) {
    EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { parse_size(text); }),
                HasSubstr("is not a size"));
  }
}

TEST(Progress, ShowsRateAndTimeLeftWithinTheTerminal) {
  const Progress progress{"writing", 250'000'000'000, 1'000'000'000'000};
  EXPECT_EQ(progress_line(progress, 1e8, 0),
            "writing  25% 250 GB of 1.00 TB, 100 MB/s, 2 h 05 min left");
  EXPECT_THAT(progress_line(progress, 1e8, 81), HasSubstr("[==      ]"));
  EXPECT_EQ(progress_line(progress, 1e8, 39), "writing  25% 100 MB/s, 2 h 05 min left");
  EXPECT_EQ(progress_line(progress, 1e8, 30), "writing  25% 2 h 05 min left");
  EXPECT_EQ(progress_line({"scoring", 10, 100, "tokens"}, 0.25, 0),
            "scoring  10% 10 of 100 tokens, 0.25/s, 6 min 00 s left");
  for (size_t columns = 1; columns < 200; ++columns) {
    EXPECT_LE(progress_line(progress, 1e8, columns).size(), columns);
  }
}

class CommandLine : public ScratchTest {
 protected:
  static void expect_one_line(const Outcome& outcome, int status, const std::string& text) {
    EXPECT_EQ(outcome.status, status) << outcome.err;
    EXPECT_THAT(outcome.err,
                AllOf(HasSubstr(text), testing::MatchesRegex("k(conv|run): [^\n]*; [^\n]*\n")));
    EXPECT_EQ(outcome.out, "");
  }

  // Every writing command refuses the source, and publishes no artifact.
  void expect_bad_source(const std::string& text) const {
    const auto before = hash_tree(path("source"));
    for (const std::string command : {"dequant", "quantize", "extract"}) {
      expect_one_line(run({"kconv", command, path("source"), path(command)}), 3, text);
      EXPECT_FALSE(exists(path(command + ".kconv")));
    }
    EXPECT_EQ(hash_tree(path("source")), before);
  }

  const std::string k2_ = data_path("kimi-k2");
};

TEST_F(CommandLine, InspectsCheckpointsAndGgufs) {
  ASSERT_EQ(run({"kconv", "quantize", k2_, path("a.gguf")}).status, 0);
  for (const auto& [model, architecture, packing] :
       {std::array<std::string, 3>{k2_, "DeepseekV3ForCausalLM", "INT4"},
        std::array<std::string, 3>{path("a.gguf"), "deepseek2", "Q4_0"}}) {
    const Json json = run({"kconv", "inspect", model, "--json"}).json();
    EXPECT_EQ(json["version"].count(), 1);
    EXPECT_EQ(json["architecture"].text(), architecture);
    EXPECT_EQ(json["experts"]["per_layer"].count(), 12);
    EXPECT_EQ(json["experts"]["parameters"].count(), 2 * 12 * 3 * 256 * 256);
    EXPECT_THAT(run({"kconv", "inspect", model, "--tensors"}).out,
                AllOf(testing::ContainsRegex(packing + " +[0-9]+ +4,718,592 +2,654,208 +4.50"),
                      HasSubstr("[768, 256]")));
  }
  const std::string awq = copy_of("encodings/awq-gemm");
  EXPECT_THAT(run({"kconv", "inspect", awq}).out, HasSubstr("INT4"));
  replace_in_file(awq + "/config.json", "\"awq\"", "\"bitsandbytes\"");
  EXPECT_THAT(run({"kconv", "inspect", awq}).err, HasSubstr("counted as stored"));
}

TEST_F(CommandLine, DryRunShowsTypesSizesAndTheFlagThatLlamaCppNeeds) {
  const Outcome text =
      run({"kconv", "quantize", k2_, path("a.gguf"), "--type", "Q4_K_M", "--dry-run"});
  EXPECT_THAT(text.out, AllOf(HasSubstr("Q6_K"), HasSubstr("would write"), HasSubstr(" free")));
  EXPECT_THAT(text.err, HasSubstr("run it with --yarn-beta-fast 1\n"));
  const Json plan = run({"kconv", "quantize", k2_, path("a.gguf"), "--dry-run", "--json"}).json();
  EXPECT_THAT(list_tree(path()), IsEmpty());
  EXPECT_EQ(run({"kconv", "quantize", k2_, path("a.gguf"), "--json"}).json()["dry_run"].boolean(),
            false);
  EXPECT_EQ(plan["files"].items()[0]["bytes"].count(), read_file(path("a.gguf")).size());
}

TEST_F(CommandLine, VerifyExitsOneOnAnyDifference) {
  run({"kconv", "extract", k2_, path("store")});
  patch_file(path("store/experts/L2-E5.bin"), 0, "damage");
  const Outcome sizes =
      run({"kconv", "verify", path("store/experts"), "--config", k2_ + "/config.json"});
  EXPECT_EQ(sizes.status, 0);
  EXPECT_THAT(sizes.out, HasSubstr("did not read the contents"));
  const Outcome sums = run({"kconv", "verify", path("store"), "--checksums"});
  EXPECT_EQ(sums.status, 1);
  EXPECT_THAT(
      sums.out,
      HasSubstr(
          R"(L2-E5.bin: wrong checksum for tensor "model.layers.2.mlp.experts.5.gate_proj.weight_packed")"));
  const Outcome preset =
      run({"kconv", "verify", path("store/experts"), "--preset", "kimi-k3", "--json"});
  EXPECT_EQ(preset.status, 1);
  EXPECT_EQ(preset.json()["problems"].items().size(), 82'432);
}

TEST_F(CommandLine, RefusesATruncatedShard) {
  truncate_file(copy_of("kimi-k2") + "/model-00002-of-000003.safetensors", 2'000'000);
  expect_bad_source("model-00002-of-000003.safetensors: is truncated");
}

TEST_F(CommandLine, RefusesAMissingShard) {
  remove_path(copy_of("kimi-k2") + "/model-00003-of-000003.safetensors");
  expect_bad_source("model-00003-of-000003.safetensors: shard is missing");
}

TEST_F(CommandLine, RefusesAGitLfsPointer) {
  write_file(copy_of("kimi-k2") + "/model-00001-of-000003.safetensors",
             "version https://git-lfs.github.com/spec/v1\noid sha256:" + std::string(64, '0') +
                 "\nsize 1465568\n");
  expect_bad_source("git lfs pull");
}

TEST_F(CommandLine, RefusesANanAndResumesOnceItIsMended) {
  const std::string name = "model.layers.2.mlp.experts.9.up_proj.weight_scale";
  patch_tensor(copy_of("kimi-k2"), name, "\xC0\x7F");
  expect_bad_source(name + "\" holds NaN");
  patch_tensor(path("source"), name, read_tensors(k2_).at(name).bytes);
  EXPECT_GT(run({"kconv", "extract", path("source"), path("extract"), "--json"})
                .json()["resumed_bytes"]
                .count(),
            0);
  EXPECT_EQ(run({"kconv", "verify", path("extract"), "--checksums"}).status, 0);
}

TEST_F(CommandLine, RefusesAnOutputThatIsAnInput) {
  const std::string source = copy_of("kimi-k2");
  const std::string shard = source + "/model-00001-of-000003.safetensors";
  expect_one_line(run({"kconv", "dequant", source, source + "/.", "--force"}), 2,
                  "is the same file as the input");
  expect_one_line(run({"kconv", "quantize", source, source + "/config.json", "--force"}), 2,
                  "is the same file as the input");
  expect_one_line(run({"krun", "logits", "-m", source, "--tokens", "1", "-o", shard, "--force"}), 2,
                  "is the same file as the input");
  EXPECT_EQ(hash_tree(source), hash_tree(k2_));
}

TEST_F(CommandLine, SeesAnInputBehindAFolderThatIsYetToBeMade) {
  const std::string source = copy_of("kimi-k2");
  const std::string config = source + "/new/../config.json";
  for (const std::vector<std::string>& words : std::vector<std::vector<std::string>>{
           {"kconv", "dequant", source, source + "/new/../../" + file_name(source), "--force"},
           {"kconv", "quantize", source, config, "--force"},
           {"kconv", "quantize", source, path("a.gguf"), "--manifest", config, "--force"},
           {"krun", "logits", "-m", source, "--tokens", "1", "-o", config, "--force"}}) {
    expect_one_line(run(words), 2, "is the same file as the input");
  }
  EXPECT_EQ(hash_tree(source), hash_tree(k2_));
}

TEST_F(CommandLine, MakesTheFoldersOfAnOutput) {
  EXPECT_EQ(run({"kconv", "quantize", k2_, path("none/../a/b/k2.gguf")}).status, 0);
  EXPECT_EQ(run({"krun", "logits", "-m", k2_, "--tokens", "1", "-o", path("c/d/logits")}).status,
            0);
  EXPECT_TRUE(exists(path("a/b/k2.gguf")));
  EXPECT_TRUE(exists(path("c/d/logits")));
}

TEST_F(CommandLine, WritesWhereALinkLeads) {
  link_file("far/a.gguf", path("link.gguf"), true);
  EXPECT_EQ(run({"kconv", "quantize", k2_, path("link.gguf")}).status, 0);
  EXPECT_THAT(list_tree(path("far")), ElementsAre("a.gguf", "a.gguf.kconv"));
  EXPECT_EQ(run({"kconv", "verify", path("link.gguf"), "--checksums"}).status, 0);
}

TEST_F(CommandLine, ReportsAFullDiskAndResumes) {
  const std::vector<std::string> command{"kconv", "quantize", k2_, path("a.gguf")};
  expect_one_line(Process(command, "ulimit -f 1000").wait(), 4, "cannot reserve");
  EXPECT_FALSE(exists(path("a.gguf")));
  EXPECT_EQ(run(command).status, 0);
  EXPECT_THAT(list_tree(path()), ElementsAre("a.gguf", "a.gguf.kconv"));

  // 4 TB of holes.
  std::string header;
  append_string(
      header,
      R"({"t":{"dtype":"BF16","shape":[1000000,2000000],"data_offsets":[0,4000000000000]}})");
  write_file(path("huge.safetensors"), header);
  truncate_file(path("huge.safetensors"), header.size() + 4'000'000'000'000);
  if (system_files().free_bytes(path()) > 4'000'000'000'000) {
    GTEST_SKIP() << "this disk has room for 4 TB";
  }
  expect_one_line(run({"kconv", "dequant", path("huge.safetensors"), path("out")}), 4,
                  "free some space");
}

TEST_F(CommandLine, NamesAMinimumOfMemoryThatWorks) {
  const Outcome refused = run({"kconv", "dequant", k2_, path("out"), "--max-memory", "1M"});
  expect_one_line(refused, 2, "raise --max-memory to at least ");
  const size_t start = refused.err.rfind(' ') + 1;
  const std::string minimum = refused.err.substr(start, refused.err.size() - start - 1);
  EXPECT_EQ(run({"kconv", "dequant", k2_, path("out"), "--max-memory", minimum}).status, 0);
}

TEST_F(CommandLine, UsageErrorsExitTwo) {
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases{
      {{"kconv"}, "a command is required"},
      {{"kconv", "dequant", k2_}, "OUT_DIR is required"},
      {{"kconv", "dequant", k2_, ""}, "OUT_DIR"},
      {{"kconv", "dequant", k2_, path("o"), "--dtype", "int8"}, "--dtype: \"int8\""},
      {{"kconv", "quantize", k2_, path("o"), "--type", "Q9"}, "choose one of native, F32"},
      {{"kconv", "extract", k2_, path("o"), "--layers", "2-1"}, "--layers"},
      {{"kconv", "quantize", k2_, path("o/")}, "names a folder"},
      {{"kconv", "inspect", k2_, "--unknown"}, "--unknown"},
      {{"krun", "-p", "x"}, "--model is required"},
      {{"krun", "-m", k2_, "--temp", "-1"}, "--temp"},
      {{"krun", "logits", "-m", k2_, "--tokens", "768", "-o", path("o")}, "has no token 768"},
      {{"krun", "tokenize", "-m", k2_}, "a text is required"},
  };
  for (const auto& [command, text] : cases) expect_one_line(run(command), 2, text);
  EXPECT_THAT(list_tree(path()), IsEmpty());
  expect_one_line(run({"krun", "-m", k2_, "--device", "cuda"}), 4, "--device cpu");
  for (const char* command :
       {"inspect", "dequant", "quantize", "split", "merge", "edit", "extract", "spine", "verify"}) {
    EXPECT_THAT(run({"kconv", command, "--help"}).out,
                HasSubstr(fmt::format("Example:\n  kconv {} ", command)));
  }
}

TEST_F(CommandLine, KrunTokenizesGeneratesAndSavesLogits) {
  write_file(path("text"), "Hello, world!");
  EXPECT_EQ(
      JsonWriter()
          .value(run({"krun", "tokenize", "-m", k2_, "-f", path("text"), "--json"}).json()["ids"])
          .finish(),
      "[410,11,403,467,0]");
  const Json generated = run({"krun", "-m", k2_, "-f", path("text"), "-n", "3", "--json"}).json();
  EXPECT_EQ(generated["ids"].items().size(), 3);
  EXPECT_THAT(run({"krun", "-m", k2_, "-p", "Hello, world!", "-n", "3"}).out,
              testing::StartsWith("Hello, world!"));

  for (int again = 0; again < 2; ++again) {
    EXPECT_EQ(run({"krun", "logits", "-m", k2_, "--tokens", "522,82,408", "-o", path("l")}).status,
              0);
  }
  const RawTensor logits = read_tensors(path("l")).at("logits");
  const std::vector<float> golden =
      read_tensors(k2_ + "/golden.safetensors").at("logits").as<float>();
  EXPECT_EQ(logits.shape, (Shape{3, 768}));
  EXPECT_LT(largest_difference(logits.as<float>(), std::span(golden).first(size_t{3} * 768)), 0.05);
  expect_one_line(run({"krun", "logits", "-m", k2_, "--tokens", "1", "-o", path("text")}), 2,
                  "already exists");
}

class Signals : public CommandLine {
 protected:
  Signals() {
    RawTensors tensors;
    for (uint32_t i = 0; i < 1200; ++i) {
      tensors[fmt::format("t{:04}", i)] = noise_tensor({100, 200 + i % 7});
    }
    write_tensors(path("source/model.safetensors"), tensors);
  }

  // A shard for each tensor, so that the job commits several times however fast the machine is.
  std::vector<std::string> command(const std::string& out) const {
    return {"kconv", "dequant", path("source"), path(out), "--max-shard-size", "1", "--json"};
  }

  uint64_t journalled_pieces() const {
    uint64_t count = 0;
    Journal(system_files(), path("out.kconv.journal"), std::nullopt)
        .replay({[&](uint64_t, const auto&) { ++count; }});
    return count;
  }

  // The job runs in slices, and is looked at only while it is stopped.
  Outcome signal_midway(int signal) const {
    Process job(command("out"));
    for (int slice = 0; slice < 100'000 && !exists(path("out/model-00001-of-01200.safetensors"));
         ++slice) {
      job.send(SIGCONT);
      std::this_thread::sleep_for(std::chrono::microseconds(500));
      job.send(SIGSTOP);
    }
    EXPECT_GT(journalled_pieces(), 0);
    expect_one_line(run(command("out")), 4, "another kconv or krun is writing");
    job.send(signal);
    job.send(SIGCONT);
    return job.wait();
  }

  void expect_resumes() const {
    const std::string first = path("out/model-00001-of-01200.safetensors");
    const int64_t written_at = system_files().status(first).value_or(FileStatus{}).modified_ns;
    const uint64_t journalled_tensors = journalled_pieces() / 2;
    EXPECT_FALSE(exists(path("out/model.safetensors.index.json")));
    EXPECT_EQ(run({"kconv", "verify", path("out")}).status, 1);
    EXPECT_GE(run(command("out")).json()["resumed_bytes"].count(), journalled_tensors * 40'000);
    EXPECT_EQ(system_files().status(first).value_or(FileStatus{}).modified_ns, written_at);
    run(command("unbroken"));
    EXPECT_TRUE(hash_tree(path("out")) == hash_tree(path("unbroken")));
  }
};

TEST_F(Signals, AKilledJobResumesToTheSameBytes) {
  EXPECT_EQ(signal_midway(SIGKILL).status, 128 + SIGKILL);
  expect_resumes();
}

TEST_F(Signals, CtrlCStopsCleanly) {
  expect_one_line(signal_midway(SIGINT), 130, "interrupted; run the same command to resume");
  expect_resumes();
}

}  // namespace
}  // namespace kconv
