// What a release stored must open in every later one.
#include "formats/imatrix.h"
#include "formats/io/file_system.h"
#include "formats/remains.h"
#include "tests/support/commands.h"
#include "tests/support/tensors.h"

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

// The sample's source had one matrix in a shard of its own, and it was killed once that was gone.
TEST_F(Stored, AJobThatHadConsumedAShardIsFinishedAsItBegan) {
  copy_of("stored/consuming-v1", "old");
  RawTensors rest = read_tensors(data_path("kimi-k2"));
  rest.erase("model.layers.1.self_attn.kv_a_proj_with_mqa.weight");
  std::string index =
      R"({"weight_map": {"model.layers.1.self_attn.kv_a_proj_with_mqa.weight": "a.safetensors")";
  for (const auto& [name, tensor] : rest) index += fmt::format(R"(, "{}": "b.safetensors")", name);
  write_file(copy_of("kimi-k2") + "/model.safetensors.index.json", index + "}}");
  write_tensors(path("source/b.safetensors"), rest);
  // That version gave the second of these no key.
  write_file(path("source/generation_config.json"), R"({"eos_token_id": [514, 100]})");
  Hashes durable = hash_tree(path("old"));
  std::erase_if(durable, [](const auto& file) { return !file.first.ends_with(".gguf"); });
  ASSERT_EQ(durable.size(), 1);

  const std::string command = "kconv quantize source old/m.gguf --split-max-tensors 1 --type ";
  expect_refusal(command + "Q4_K_S", 2, "repeat that command with kconv 0.1.0");
  succeeds(command + "Q4_K_M --consume-source");
  EXPECT_FALSE(exists(path("source/b.safetensors")));
  EXPECT_THAT(hash_tree(path("old")), testing::IsSupersetOf(durable));
  EXPECT_EQ(ManifestReader(system_files(), path("old/m.gguf.kconv")).head().plan,
            read_consumer(system_files(), data_path("stored/consuming-v1/m.gguf.kconv.consumed"))
                .value_or(ConsumerRecord{})
                .plan);
  succeeds("kconv verify old/m.gguf --checksums");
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
