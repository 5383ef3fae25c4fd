// What a release stored must open in every later one.
#include "formats/imatrix.h"
#include "formats/io/file_system.h"
#include "tests/support/commands.h"

namespace kconv {
namespace {

class Stored : public CommandTest<> {
 protected:
  Stored() {
    copy_of("encodings/ct-int4-g32", "packed");
    for (const char* name : {"kimi-k2", "kimi-k3", "stored"}) {
      link_file(data_path(name), path(name), true);
    }
  }
};

TEST_F(Stored, AJournalResumes) {
  copy_of("stored/part-v1", "old");
  const Json report = succeeds("kconv dequant packed old/half --max-shard-size 1K --json").json();
  EXPECT_EQ(report["resumed_bytes"].count(), 4213);
  succeeds("kconv verify old/half --source packed");
}

TEST_F(Stored, AManifestVerifiesAndRemainsStandForTheirShard) {
  copy_of("stored/consumed-v1", "old");
  succeeds("kconv verify old/eaten --source packed");
  remove_path(path("packed/model.safetensors"));
  const Json report = succeeds("kconv dequant packed old/eaten --consume-source --json").json();
  EXPECT_EQ(report["resumed_bytes"].count(), report["total_bytes"].count());
  succeeds("kconv verify old/eaten --checksums");
}

TEST_F(Stored, AStoresManifestIsFoundThroughItsHomeLink) {
  copy_of("stored/store-v1", "old");
  succeeds("kconv extract kimi-k3 new --out-experts far");
  succeeds("kconv spine --src kimi-k3 --out spine.gguf --primary-experts /models/far/experts");
  move_path(path("new"), path("old/store"));
  move_path(path("far"), path("old/far/experts"));
  move_path(path("spine.gguf"), path("old/store/spine.gguf"));
  EXPECT_THAT(succeeds("kconv verify old/far/experts --checksums").out, HasSubstr("the manifest"));
}

TEST_F(Stored, CovariancesAndSensitivitiesAreUsed) {
  const Imatrix imatrix = read_imatrix(system_files(), data_path("stored/covariance-v1.gguf"));
  EXPECT_EQ(imatrix.sensitivities.size(), 35);
  EXPECT_THAT(succeeds("kconv quantize kimi-k2 a.gguf --imatrix stored/covariance-v1.gguf "
                       "--tensor-type 1.attn_q_b=Q4_0")
                  .out,
              HasSubstr("compensated in 1 tensor"));
}

TEST_F(Stored, ARecipeIsSavedAsItWasGiven) {
  succeeds(
      "kconv quantize kimi-k2 a.gguf --tensor-type-file stored/recipe-v1.txt --dry-run "
      "--save-recipe again.txt");
  EXPECT_EQ(read_file(path("again.txt")), read_file(data_path("stored/recipe-v1.txt")));
}

}  // namespace
}  // namespace kconv
