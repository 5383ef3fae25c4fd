// What not even --force may replace, because it belongs to another model or is the only copy of
// one.
#include <filesystem>

#include "tests/support/commands.h"
#include "tests/support/stores.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

class OtherModels : public CommandTest<StoreTest> {
 protected:
  OtherModels() { copy_of("kimi-k2", "k2"); }

  void move(const std::string& from, const std::string& to) {
    for (const std::string ending : {"", ".kconv"}) {
      std::filesystem::rename(path(from + ending), path(to + ending));
    }
  }
};

TEST_F(OtherModels, AGgufTakesThePlaceOfNoPartOfOne) {
  copy_of("scribe", "other");
  succeeds("kconv extract k2 s");
  for (const char* part : {"s/spine.gguf", "s/experts/L1-E0.bin", "s.kconv", "other/config.json",
                           "other/model-00001-of-000004.safetensors"}) {
    const std::string before = read_file(path(part));
    expect_refusal(fmt::format("kconv quantize k2 {} --force", part), 2, part);
    EXPECT_TRUE(read_file(path(part)) == before) << part;
  }
  expect_refusal("kconv extract --src " + k31() + " --out-indexer other/config --force", 2,
                 "part of a model");
  write_file(path("other/old.gguf"), "cut short");
  succeeds("kconv quantize k2 other/old.gguf --force");
}

TEST_F(OtherModels, AnOnlyCopyThatIsMovedWithItsManifestStaysGuarded) {
  copy_of("kimi-k2", "a");
  copy_of("kimi-k2", "b");
  succeeds("kconv quantize a a.gguf");
  succeeds("kconv quantize a a.gguf --consume-source");
  succeeds("kconv extract b s --consume-source");
  std::filesystem::create_directory(path("new"));
  move("a.gguf", "new/moved.gguf");
  move("s", "new/s");
  expect_refusal("kconv quantize k2 new/moved.gguf --force", 2, "is the only copy");
  expect_refusal("kconv extract k2 new/s --replace-in new/s/experts", 2, "is the only copy");
  std::filesystem::remove_all(path("a.gguf.kconv.consumed"));
  succeeds("kconv quantize k2 new/moved.gguf --force");
}

TEST_F(OtherModels, NoLogitsTakeThePlaceOfAStoresOrAnAdaptersSettings) {
  succeeds("kconv extract " + k31() + " s");
  write_file(path("tuned/adapter_config.json"), "{}");
  for (const std::string part : {"s/k31-indexer.json", "tuned/adapter_config.json"}) {
    expect_refusal("krun logits -m k2 --tokens 1 --force -o " + part, 2, "part of a model");
  }
}

TEST_F(OtherModels, AFurtherHeadIsNotConsumedWhateverItsName) {
  edit_tensors(path("k2"), [](RawTensors& all) { all["mlm_head.weight"] = noise_tensor({4, 4}); });
  EXPECT_THAT(succeeds("kconv quantize k2 a.gguf --consume-source").err,
              HasSubstr("the output lacks its \"mlm_head.weight\""));
}

TEST_F(OtherModels, AnOnlyCopyThatWasDeletedIsNoneAnyMore) {
  copy_of("kimi-k2", "a");
  succeeds("kconv quantize a a.gguf --consume-source");
  remove_path(path("a.gguf"));
  succeeds("kconv quantize k2 a.gguf --type Q8_0 --force");
}

TEST_F(OtherModels, TheOutsideExpertsOfAMovedOnlyCopyStayGuarded) {
  copy_of("kimi-k2", "a");
  succeeds("kconv extract a s --out-experts e --consume-source");
  std::filesystem::create_directory(path("new"));
  move("s", "new/s");
  std::filesystem::rename(path("s.kconv.consumed"), path("new/s.kconv.consumed"));
  expect_refusal("kconv extract k2 --replace-in e", 2, "is the only copy");
}

}  // namespace
}  // namespace kconv
