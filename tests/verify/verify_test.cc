#include "verify/verify.h"

#include "convert/models/architecture.h"
#include "formats/gguf.h"
#include "tests/support/files.h"
#include "tests/support/jobs.h"

namespace kconv {
namespace {

class Verify : public ScratchTest {
 protected:
  // Each as "kind path tensor".
  std::vector<std::string> problems(const std::string& name,
                                    const VerifyOptions& options = {}) const {
    std::vector<std::string> found;
    for (const Problem& problem : verify_artifact(system_files(), path(name), options).problems) {
      found.push_back(fmt::format("{} {}{}{}", name_of(problem.kind),
                                  problem.path.substr(path().size()),
                                  problem.tensor.empty() ? "" : " ", problem.tensor));
    }
    return found;
  }
};

TEST_F(Verify, NamesEachMissingWrongSizedAndStrayFile) {
  extract(data_path("kimi-k3"), path("store"));
  const Checkpoint source(system_files(), data_path("kimi-k3"));
  const VerifyOptions by_config{.geometry = expert_geometry(config_of(source))};
  EXPECT_THAT(problems("store"), IsEmpty());
  EXPECT_THAT(problems("store/experts", by_config), IsEmpty());

  // As many files as before, so that counting them is not enough.
  move_path(path("store/experts/L1-E2.bin"), path("store/experts/L1-E02.bin"));
  truncate_file(path("store/experts/L5-E31.bin"), 3263);
  write_file(path("store/experts/lost+found/x"), "");
  const auto expected =
      ElementsAre("missing store/experts/L1-E2.bin", "wrong_size store/experts/L5-E31.bin",
                  "stray store/experts/L1-E02.bin");
  for (const char* name : {"store", "store/", "store/experts", "store.kconv"}) {
    EXPECT_THAT(problems(name), expected) << name;
  }
  EXPECT_THAT(problems("store", {.checksums = true}), expected);
  EXPECT_THAT(problems("store", by_config), expected);
}

TEST_F(Verify, NamesTheTensorThatABadChecksumBelongsTo) {
  quantize(data_path("kimi-k2"), path("a.gguf"), {.splits = {.most_bytes = 3'000'000}});
  const GgufModel model = read_gguf(system_files(), path("a-00001-of-00003.gguf"));
  const Extent& data =
      std::ranges::find(model.tensors, "blk.2.ffn_down_exps.weight", &GgufTensor::name)->data;
  patch_file(data.input->path, data.offset_bytes, "damage");
  patch_file(data.input->path, data.end_bytes() - 6, "damage");
  patch_file(path("a-00001-of-00003.gguf"), 2000, "damage");
  EXPECT_THAT(problems("a.gguf"), IsEmpty());
  EXPECT_THAT(problems("a-00002-of-00003.gguf", {.checksums = true}),
              ElementsAre("bad_checksum a-00001-of-00003.gguf",
                          "bad_checksum a-00003-of-00003.gguf blk.2.ffn_down_exps.weight"));
}

TEST_F(Verify, DoesNotVouchForAFileThatTheManifestLacks) {
  quantize(data_path("kimi-k2"), path("a.gguf"), {.splits = {.most_bytes = 3'000'000}});
  write_file(path("a-00002-of-00004.gguf"), "junk");
  EXPECT_THAT(problems("a-00002-of-00004.gguf"), ElementsAre("stray a-00002-of-00004.gguf"));
  write_file(path("a.gguf"), "junk");
  EXPECT_THAT(problems("a.gguf"), ElementsAre("stray a.gguf"));
}

TEST_F(Verify, FollowsAnArtifactThatMovedWithItsManifest) {
  quantize(data_path("kimi-k2"), path("here/a.gguf"));
  dequant(data_path("kimi-k2"), path("here/b"));
  move_path(path("here"), path("there"));
  for (const std::string ending : {"", ".kconv"}) {
    move_path(path("there/a.gguf" + ending), path("there/c.gguf" + ending));
    move_path(path("there/b" + ending), path("there/d" + ending));
  }
  EXPECT_THAT(problems("there/c.gguf", {.checksums = true}), IsEmpty());
  EXPECT_THAT(problems("there/d", {.checksums = true}), IsEmpty());
  EXPECT_TRUE(quantize(data_path("kimi-k2"), path("there/c.gguf")).was_finished);
}

TEST_F(Verify, FailsWhatIsUnfinished) {
  extract(data_path("kimi-k2"), path("part"), {.layers = IndexRange{1, 1}});
  EXPECT_THAT(problems("part"), ElementsAre("unfinished part"));
  std::atomic<bool> stop = false;
  const JobOptions job{.supervision = {[&](const Progress&) { stop = true; }, &stop}};
  failure_of(ErrorKind::kInterrupted, [&] { dequant(data_path("kimi-k2"), path("out"), {}, job); });
  EXPECT_THAT(problems("out"), ElementsAre("unfinished out"));
}

TEST_F(Verify, ChecksHeadersWhereThereIsNoManifest) {
  quantize(data_path("kimi-k2"), path("a.gguf"));
  remove_path(path("a.gguf.kconv"));
  copy_of("kimi-k2");
  EXPECT_THAT(problems("a.gguf"), IsEmpty());
  EXPECT_THAT(problems("source"), IsEmpty());
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { problems("a.gguf", {.checksums = true}); }),
              HasSubstr("a.gguf.kconv: is missing"));
  truncate_file(path("a.gguf"), 1'000'000);
  remove_path(path("source/model-00002-of-000003.safetensors"));
  EXPECT_THAT(problems("a.gguf"), ElementsAre("malformed a.gguf"));
  EXPECT_THAT(problems("source"), ElementsAre("malformed source"));
}

}  // namespace
}  // namespace kconv
