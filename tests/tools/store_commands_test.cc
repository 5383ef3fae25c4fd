#include "tests/support/commands.h"
#include "tests/support/stores.h"

namespace kconv {
namespace {

using StoreCommands = CommandTest<StoreTest>;

TEST_F(StoreCommands, TakeTheReferenceToolsFlags) {
  k31();
  succeeds(
      "kconv extract --src k31 --out-experts experts --out-resident resident --out-meta meta "
      "--workers 1 --layers 1-5 --expert-range 0-31");
  const std::string spine =
      "kconv spine --meta meta --src resident/tensors --primary-experts experts --dir-b-experts b "
      "--name Mine --out ";
  succeeds(spine + "a.gguf");
  EXPECT_THAT(succeeds(spine + "b.gguf --compact").out, HasSubstr("truncate -s"));
  EXPECT_EQ(hash_tree(path("experts")), reference("experts/"));
  EXPECT_EQ(hash_tree(path())["k31-indexer.bin"], reference("")["k31-indexer.bin"]);
  EXPECT_TRUE(read_file(path("a.gguf")).starts_with(read_file(path("b.gguf"))));
  const Json plan = succeeds(spine + "c.gguf --dry-run --json").json();
  EXPECT_EQ(
      plan["header_sha256"].text(),
      sha256(bytes_of(read_file(path("a.gguf"))).first(plan["header_bytes"].count().value_or(0))));
  EXPECT_EQ(succeeds("kconv verify . --checksums --json").json()["file_count"].count(),
            160 + 3 + 2 + 4 + 166);
  EXPECT_THAT(succeeds("krun -m a.gguf -p Hi -n 2").err,
              testing::MatchesRegex("krun: experts: hit rate .*/s; [^\n]*\n"));

  patch_file(path("resident/tensors/language_model.lm_head.weight"), 8, "\1\1");
  EXPECT_THAT(typed(spine + "c.gguf").err,
              HasSubstr("wrong checksum for tensor \"language_model.lm_head.weight\""));
}

TEST_F(StoreCommands, TakeNoIndexerOfAnotherCheckpoint) {
  succeeds("kconv extract --src " + k31() + " --out-indexer k31-indexer");
  remove_path(path("k31-indexer.kconv"));
  const std::string spine = "kconv spine --src k31 --primary-experts experts --out ";
  succeeds(spine + "a.gguf");
  patch_file(path("k31-indexer.bin"), 5'000, "other");
  expect_refusal(spine + "b.gguf", 2, "is another checkpoint's");
}

TEST_F(StoreCommands, PrintCommandsThatRunTheStore) {
  k31();
  const Json report =
      succeeds("kconv extract k31 out --out-experts a --out-experts b,c --json").json();
  EXPECT_THAT(report["commands"]["ds4"].text(),
              AllOf(HasSubstr("DS4_K3_DSA=" + path("out/k31-indexer.bin")),
                    HasSubstr("./ds4 -m " + path("out/spine.gguf")), HasSubstr(" --raw -p ")));
  const std::string& krun = report["commands"]["krun"].text();
  const Json text =
      succeeds(krun.substr(0, krun.find(" -p ")) + " -p Hi -n 3 --expert-cache 0 --json").json();
  EXPECT_EQ(text["ids"].items().size(), 3);
  EXPECT_EQ(text["experts"]["hits"].count(), 0);
  EXPECT_TRUE(succeeds("kconv extract " + data_path("kimi-k2") + " k2 --json")
                  .json()["commands"]["ds4"]
                  .is_null());
}

TEST_F(StoreCommands, CountHomesAndReplaceWithoutForce) {
  write_unrecorded_store("s");
  successor();
  write_file(path("b/L1-E0.bin"), read_file(path("s/experts/L1-E0.bin")));
  remove_path(path("s/experts/L1-E1.bin"));
  const std::string replace = "kconv extract --src successor --replace-in s/experts,b";
  const Hashes before = hash_tree(path());
  EXPECT_EQ(
      succeeds(replace + " --check-homes").out,
      "check-homes: 160 experts; homes per expert: 0 home(s): 1, 1 home(s): 158, 2 home(s): 1\n");
  EXPECT_EQ(hash_tree(path()), before);

  expect_refusal(replace + " --out-meta s/meta", 2, "have no file for 1 of the experts");
  succeeds(replace + " --out-experts b --done-file done --out-meta s/meta");
  EXPECT_THAT(read_file(path("done")), testing::StartsWith("L1-E0\nL1-E1\n"));
  EXPECT_EQ(list_tree(path("b")).size(), 160);
  succeeds("kconv verify s/experts --checksums");
}

TEST_F(StoreCommands, WriteNoMetaWithoutAWholeTokenizer) {
  const std::string ranks = copy_of("kimi-k3", "k3") + "/tiktoken.model";
  succeeds("kconv extract --src k3 --out-experts x --out-meta meta");
  const std::string line = "kconv extract --src k3 --replace-in x --out-meta meta";
  write_file(ranks, read_file(ranks).substr(0, 1000));
  expect_refusal(line, 3, "tiktoken.model");
  remove_path(ranks);
  expect_refusal(line, 3, "download the model's tokenizer");
  succeeds("kconv verify meta --checksums");
}

TEST_F(StoreCommands, TakeNoOtherModelsFolderForMeta) {
  copy_of("kimi-k3", "k3");
  succeeds("kconv extract --src k3 --out-experts x --out-meta meta");
  const std::string line = "kconv extract --src k3 --replace-in x --out-meta ";
  for (const std::string name : {"config.json", "tokenizer.json", "model.safetensors"}) {
    write_file(path("other/" + name), "{}");
    expect_refusal(line + "other", 2, name + ", and is not a store's meta/");
    remove_path(path("other"));
  }
  remove_path(path("meta/tensor_inventory_offsets.json"));
  succeeds(line + "meta");
  remove_path(path("meta.kconv"));
  succeeds(line + "meta");
}

TEST_F(StoreCommands, RefuseWhatCannotWorkBeforeWritingAnything) {
  copy_of("kimi-k3", "k3");
  write_file(path("x/L1-E0.bin"), std::string(3264, '\0'));
  write_file(path("old/experts/L1-E0.bin"), "");
  const Hashes before = hash_tree(path());
  for (const auto& [line, text] : std::initializer_list<std::pair<const char*, const char*>>{
           {"kconv extract k3", "OUT_DIR is required"},
           {"kconv extract --out-experts y", "SRC is required"},
           {"kconv extract --src k3 --out-experts y --check-homes", "goes with --replace-in"},
           {"kconv extract --src k3 --replace-in y", "y: is not a folder"},
           {"kconv extract --src k3 --replace-in x --out-experts x --done-file x/done",
            "only experts"},
           {"kconv extract --src k3 --replace-in x --out-experts x --done-file k3/config.json",
            "not a list of experts"},
           {"kconv extract --src k3 --out-meta m --out-experts x", "already exists"},
           {"kconv extract --src k3 --out-meta y --out-experts y", "a folder of its own"},
           {"kconv extract k3 y --out-experts y", "a folder of its own"},
           {"kconv extract --src k3 --out-meta k3", "same file as the input"},
           {"kconv spine --src x --out a.gguf --primary-experts x", "also give --meta"},
           {"kconv spine --src k3 --out x/a.gguf --primary-experts x", "only experts"},
           {"kconv extract --src k3 --out-experts y,y/z", "folders that are apart"},
           {"kconv extract k3 old --out-experts y --force", "would be taken for this store's"},
           {"kconv verify k3 --crc-table sums", "is not a store"},
           {"krun -m k3 --experts x", "is not a spine"}}) {
    const Outcome outcome = typed(line);
    EXPECT_EQ(outcome.status, 2) << line;
    EXPECT_THAT(outcome.err, HasSubstr(text)) << line;
  }
  EXPECT_EQ(hash_tree(path()), before);
}

}  // namespace
}  // namespace kconv
