// A store that is put together from parts, or was downloaded.
#include <filesystem>

#include "formats/json_writer.h"
#include "tests/support/commands.h"
#include "tests/support/downloads.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

class SeparateParts : public CommandTest<> {
 protected:
  static constexpr const char* kSpine =
      "kconv spine --meta m --src r/tensors --out s.gguf --primary-experts e";

  SeparateParts() {
    copy_of("kimi-k3", "k3");
    succeeds("kconv extract k3 --out-meta m --out-resident r --out-experts e");
  }
};

TEST_F(SeparateParts, ASpineTakesNoOtherCheckpointsSettings) {
  replace_in_file(path("k3/config.json"), "{", R"({"tuned": true,)");
  succeeds("kconv extract k3 --out-meta m --force");
  expect_refusal(kSpine, 3, "m: is of a checkpoint with another config");
}

TEST_F(SeparateParts, ASpineTakesNoDamagedTensorThatKeptItsTime) {
  const std::string head = path("r/tensors/language_model.lm_head.weight");
  const auto time = std::filesystem::last_write_time(head);
  patch_file(head, 100, "a<a<");
  std::filesystem::last_write_time(head, time);
  expect_refusal(kSpine, 3, "wrong checksum");
}

TEST_F(SeparateParts, NoCrcTableVouchesForADamagedDownload) {
  succeeds("kconv extract k3 d");
  remove_path(path("d.kconv"));
  write_download_records(path("d"));
  succeeds("kconv verify d/spine.gguf --checksums --write-crc-table good.sums");
  succeeds("kconv verify d --crc-table good.sums");
  patch_file(path("d/experts/L3-E1.bin"), 0, "damage");
  for (const char* part : {"d", "d/spine.gguf", "d/experts --config k3/config.json"}) {
    EXPECT_EQ(typed(fmt::format("kconv verify {} --write-crc-table bad.sums", part)).status, 1);
    EXPECT_FALSE(exists(path("bad.sums"))) << part;
  }
}

TEST_F(SeparateParts, TheLastLayersOfAReplacementAddNoSpineToOthersExperts) {
  patch_tensor(copy_of("kimi-k3", "tuned"),
               "language_model.model.layers.1.block_sparse_moe.experts.0.w1.weight_packed", "new");
  succeeds("kconv extract k3 s");
  succeeds("kconv extract tuned s --replace-in s/experts --layers 1-2");
  expect_refusal("kconv extract k3 s --replace-in s/experts --layers 3-5", 2, "another source");
  succeeds("kconv extract tuned s --replace-in s/experts --layers 3-5");
  succeeds("kconv verify s --source tuned");
}

TEST_F(SeparateParts, ASpineWithNoManifestRunsOnlyWithItsOwnExperts) {
  succeeds("kconv extract k3 s");
  remove_path(path("s.kconv"));
  succeeds("kconv extract k3 --replace-in s/experts");
  succeeds("krun -m s -p Hi -n 1");
  succeeds("kconv verify s");
  patch_tensor(path("k3"), "language_model.model.norm.weight", "a<");
  succeeds("kconv extract k3 --replace-in s/experts");
  expect_refusal("krun -m s -p Hi -n 1", 3, "from another checkpoint");
  EXPECT_THAT(typed("kconv verify s").out, HasSubstr("from another checkpoint"));
}

TEST_F(SeparateParts, NorWithThoseOfAStoreThatHasBeenReplacedAroundIt) {
  succeeds("kconv extract k3 s");
  write_file(path("s/old.gguf"), read_file(path("s/spine.gguf")));
  succeeds("krun -m s/old.gguf -p Hi -n 1");
  patch_tensor(path("k3"), "language_model.model.norm.weight", "a<");
  succeeds("kconv extract k3 s --replace-in s/experts");
  expect_refusal("krun -m s/old.gguf -p Hi -n 1", 3, "from another checkpoint");
  EXPECT_THAT(typed("kconv verify s/old.gguf").out, HasSubstr("from another checkpoint"));
}

TEST_F(SeparateParts, AnyPartOfK31ShowsThatItsIndexerIsMissing) {
  for (const std::string& name : list_tree(path("k3/k31-overlay"))) {
    write_file(path("k3/" + name), read_file(path("k3/k31-overlay/" + name)));
  }
  for (const std::string kept : {"meta", "experts.kconv", "k31-indexer.json"}) {
    remove_path(path("s"));
    succeeds("kconv extract k3 --out-experts s/experts --out-meta s/meta");
    succeeds("kconv spine --src k3 --out s/spine.gguf --primary-experts experts");
    for (const std::string& name : sorted_names(system_files(), path("s"))) {
      if (name != kept && name != "experts" && name != "spine.gguf") remove_path(path("s/" + name));
    }
    expect_refusal("krun -m s -p 0.1.2.3.4.5.6.7.8.9 -n 1", 3, "k31-indexer.bin: is missing");
    EXPECT_EQ(typed("kconv verify s").status, 1) << kept;
  }
}

TEST_F(SeparateParts, NoArtifactIsItsOwnSource) {
  succeeds("kconv quantize k3 a.gguf Q8_0 --allow-incompatible");
  succeeds("kconv dequant k3 b");
  expect_refusal("kconv verify a.gguf --source a.gguf", 2, "is the source itself");
  expect_refusal("kconv verify b --source b", 2, "is the source itself");
}

// Its first row is beyond any sample, which is taken from the middle.
TEST_F(SeparateParts, OneChangedTokenRowTellsAFineTunesPartsFromItsBases) {
  const std::string tuned = copy_of("kimi-k3", "tuned");
  patch_tensor(tuned, "language_model.model.layers.1.block_sparse_moe.experts.0.w1.weight_packed",
               "new");
  succeeds("kconv extract k3 s");
  succeeds("kconv extract tuned --replace-in s/experts");
  succeeds("kconv verify s");
  succeeds("krun -m s -p Hi -n 1");

  patch_tensor(tuned, "language_model.lm_head.weight", "a<");
  succeeds("kconv extract tuned --replace-in s/experts");
  succeeds("kconv spine --src tuned --out other.gguf --primary-experts e");
  for (const char* mixture : {"s", "other.gguf"}) {
    expect_refusal(fmt::format("krun -m {} -p Hi -n 1", mixture), 3, "from another checkpoint");
    EXPECT_THAT(typed(fmt::format("kconv verify {}", mixture)).out,
                HasSubstr("from another checkpoint"));
  }
  succeeds(kSpine);
  succeeds("kconv verify s.gguf");
  succeeds("kconv spine --src tuned --out own.gguf --primary-experts s/experts");
  succeeds("kconv verify own.gguf");
}

TEST_F(SeparateParts, AK3SpineKeepsAFineTunesTemplateAndTokens) {
  write_file(path("k3/chat_template.jinja"), "{{ pad_token }}{{ messages[0].content }}[EOS]  a");
  replace_in_file(
      path("k3/tokenizer_config.json"), R"("added_tokens_decoder": {)",
      R"("added_tokens_decoder": {"409": {"content": "<a>", "special": false, "rstrip": true},)");
  for (int run = 0; run < 2; ++run) succeeds("kconv extract k3 s");
  const auto prompt_of = [&](const std::string& model) {
    const Outcome reply =
        run({"krun", "-m", path(model), "--chat", "-p", "<a> b", "-n", "0", "--json"});
    return JsonWriter().value(reply.json()["prompt_ids"]).finish();
  };
  EXPECT_THAT(prompt_of("k3"), HasSubstr("409"));
  EXPECT_EQ(prompt_of("s"), prompt_of("k3"));
}

TEST_F(SeparateParts, ExpertsThatAreRepairedFromAFineTuneBecomeItsOwn) {
  succeeds(kSpine);
  patch_tensor(path("k3"),
               "language_model.model.layers.1.block_sparse_moe.experts.0.w1.weight_packed", "new");
  patch_tensor(path("k3"), "language_model.lm_head.weight", "a<");
  succeeds("kconv verify e --source k3 --repair --force");
  expect_refusal("krun -m s.gguf -p Hi -n 1", 3, "from another checkpoint");
  succeeds("kconv spine --src k3 --out s.gguf --primary-experts e --force");
  succeeds("kconv verify s.gguf");
}

TEST_F(SeparateParts, ExpertsAloneAnswerForTheResidentTensorsThatTheyRead) {
  write_download_records(copy_of("kimi-k3", "download"));
  for (const char* source : {"download", "k3"}) {
    patch_tensor(path(source), "language_model.lm_head.weight", "\xC0\x7F");
  }
  EXPECT_THAT(typed("kconv extract download --out-experts other").err,
              HasSubstr("does not have the hash"));
  expect_refusal("kconv extract k3 --out-experts e --force", 3, "lm_head.weight");
}

TEST_F(SeparateParts, ASpineThatWasNotFinishedLeavesAMixtureRefused) {
  succeeds("kconv extract k3 s");
  patch_tensor(path("k3"), "language_model.lm_head.weight", "\x15\x50");  // too large for Q8_0
  expect_refusal("kconv extract k3 --replace-in s/experts", 3, "too large for Q8_0");
  succeeds("kconv extract k3 --replace-in s/experts --force");
  EXPECT_EQ(
      typed("kconv spine --src k3 --out s/spine.gguf --primary-experts s/experts --force").status,
      3);
  expect_refusal("krun -m s -p Hi -n 1", 3, "from another checkpoint");
}

TEST_F(SeparateParts, AStoreWhoseExpertsAnotherHasTakenOverIsAMixture) {
  succeeds("kconv extract k3 a --out-experts shared");
  succeeds("kconv extract k3 b --out-experts shared --force");
  succeeds("kconv verify a --checksums");
  patch_tensor(path("k3"),
               "language_model.model.layers.1.block_sparse_moe.experts.0.w1.weight_packed", "new");
  succeeds("kconv extract k3 b --out-experts shared --force");
  EXPECT_THAT(typed("kconv verify a --checksums").out, HasSubstr("from another checkpoint"));
  expect_refusal("krun -m a -p Hi -n 1", 3, "from another checkpoint");
}

}  // namespace
}  // namespace kconv
