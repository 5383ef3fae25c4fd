// How krun checks a model that kconv wrote against its manifest.
#include "tests/support/commands.h"
#include "tests/support/stores.h"

namespace kconv {
namespace {

class KrunChecksums : public CommandTest<StoreTest> {
 protected:
  void flip_bit(const std::string& name, size_t offset) const {
    const char byte = read_file(path(name)).at(offset);
    patch_file(path(name), offset, std::string(1, static_cast<char>(byte ^ 1)));
  }
  size_t middle_of(const std::string& name) const { return read_file(path(name)).size() / 8 * 4; }
};

TEST_F(KrunChecksums, ADamagedGgufOrCheckpointGivesNoResult) {
  copy_of("scribe", "scribe");
  succeeds("kconv quantize scribe m.gguf");
  succeeds("kconv dequant scribe m");
  flip_bit("m.gguf", middle_of("m.gguf"));
  flip_bit("m/model-00001-of-00001.safetensors", middle_of("m/model-00001-of-00001.safetensors"));
  for (const std::string model : {"m.gguf", "m"}) {
    for (const char* line : {"krun -p Hi -n 1 -m ", "krun logits --tokens 1 -o out -m ",
                             "krun perplexity -c 4 --chunks 1 --save-base out -m ",
                             "krun compare -c 4 --chunks 1 -m scribe --base ",
                             "krun imatrix -p one,two,three,four,five -c 4 -o out -m "}) {
      expect_refusal(line + model, 3, "wrong checksum for \"");
    }
    succeeds("krun -p Hi -n 1 --no-checksums -m " + model);
    remove_path(path(model + ".kconv"));
    succeeds("krun -p Hi -n 1 -m " + model);
  }
}

TEST_F(KrunChecksums, AnEditedKeyGetsAWarning) {
  succeeds("kconv quantize " + data_path("scribe") + " m.gguf --name Scribe");
  const std::string line = "krun perplexity -m m.gguf -c 4 --chunks 1";
  EXPECT_EQ(succeeds(line).err, "");
  replace_in_file(path("m.gguf"), "Scribe", "Writer");
  EXPECT_THAT(succeeds(line).err, HasSubstr("m.gguf: is not as kconv wrote it"));
}

TEST_F(KrunChecksums, EachPartOfAStoreIsChecked) {
  succeeds("kconv extract " + k31() + " store");
  const std::string line = "krun perplexity -m store -c 64 --chunks 2";
  const std::vector<std::pair<std::string, size_t>> places{
      {"store/spine.gguf", middle_of("store/spine.gguf")},
      {"store/k31-indexer.bin", middle_of("store/k31-indexer.bin")},
      {"store/experts/L1-E0.bin", 0}};
  for (const auto& [name, offset] : places) {
    flip_bit(name, offset);
    expect_refusal(line, 3, name + ": wrong checksum");
    flip_bit(name, offset);
  }
  replace_in_file(path("store/k31-indexer.json"), "{", "{ ");
  EXPECT_THAT(succeeds(line).err, HasSubstr("k31-indexer.json: is not as kconv wrote it"));
  replace_in_file(path("store/k31-indexer.json"), "{ ", "{");
  move_path(path("store/experts"), path("moved"));
  succeeds(line + " --experts moved");
  flip_bit("moved/L1-E0.bin", 0);
  expect_refusal(line + " --experts moved", 3, "L1-E0.bin: wrong checksum");
}

}  // namespace
}  // namespace kconv
