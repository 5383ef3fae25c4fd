// Comparing with the source, repairing from it, and checking a download.
#include <cstdlib>
#include <random>

#include "formats/gguf.h"
#include "tests/support/commands.h"
#include "tests/support/downloads.h"
#include "tests/support/ggufs.h"
#include "tests/support/stores.h"
#include "tests/support/watched_files.h"
#include "verify/verify.h"

namespace kconv {
namespace {

class Proof : public CommandTest<StoreTest> {
 protected:
  Proof() {
    copy_of("kimi-k2", "k2");
    copy_of("kimi-k3", "k3");
  }

  void flip(const std::string& name, uint64_t offset, uint8_t bits = 1) const {
    patch_file(path(name), offset,
               std::string(1, static_cast<char>(read_file(path(name))[offset] ^ bits)));
  }

  // Each as "kind tensor".
  std::vector<std::string> problems(const std::string& line) const {
    const Outcome outcome = typed("kconv verify " + line + " --json");
    EXPECT_EQ(outcome.status, 1) << line << outcome.err;
    const Json verdict = outcome.json();
    std::vector<std::string> found;
    for (const Json& problem : verdict["problems"].items()) {
      found.push_back(problem["kind"].text() + " " + problem["tensor"].text());
    }
    return found;
  }

  uint64_t start_of(const std::string& gguf, std::string_view name) const {
    const GgufModel model = read_gguf(system_files(), path(gguf));
    return std::ranges::find(model.tensors, name, &GgufTensor::name)->data.offset_bytes;
  }
};

TEST_F(Proof, EveryCommandsPlanIsMadeAgainFromItsManifest) {
  k31();
  write_imatrix(path("i.gguf"), {{"blk.0.ffn_up.weight", {std::vector<float>(256, 2), {1}}},
                                 {"other", {{1}, {1}}}});
  write_file(path("chat.jinja"), "a\tb\n%");
  for (const auto& [command, check] : std::vector<std::pair<std::string, std::string>>{
           {"dequant k2 a --dtype F32 --max-shard-size 9M", "a --source k2"},
           {"quantize k2 b --type int4-g32 --token-embedding-type int8-g64", "b --source k2"},
           {"quantize k2 c.gguf --type Q4_0 --imatrix i.gguf --exclude-weights other --tensor-type "
            "shexp=Q8_0 --prune-layers 2 --unsplit-mla "
            "--output-tensor-type Q5_0 --name N --no-tensor-first-split --split-max-tensors 9 "
            "--chat-template-file chat.jinja",
            "c.gguf --source k2"},
           {"edit c.gguf --override-kv a.b=int:3 --remove-kv general.name", "c.gguf --source k2"},
           {"quantize c.gguf d.gguf Q8_0 --allow-requantize --keep-split --pure",
            "d.gguf --source c.gguf"},
           {"merge c.gguf e.gguf --override-kv a.b=bool:true", "e.gguf --source c.gguf"},
           {"split e.gguf f --split-max-size 1M", "f --source e.gguf"},
           {"extract k31 g --out-experts g1,g2 --compact", "g --source k31"},
           {"extract --src k3 --out-experts h/experts --out-meta h/meta --out-resident h/resident",
            "h --source k3"},
           {"spine --src h/resident --meta h/meta --out h/spine.gguf --primary-experts experts",
            "h --source k3"}}) {
    succeeds("kconv " + command);
    const Json verdict = succeeds("kconv verify " + check + " --json").json();
    EXPECT_EQ(verdict["basis"].text(), "source");
    EXPECT_GT(verdict["pieces"].count(), 10);
    EXPECT_EQ(verdict["compared_pieces"].count(), verdict["pieces"].count());
  }
  move_path(path("i.gguf"), path("moved.gguf"));
  expect_refusal("kconv verify c.gguf --source k2", 2, "name it with --imatrix");
  EXPECT_THAT(succeeds("kconv verify c.gguf --source k2 --imatrix moved.gguf --sample 5").out,
              HasSubstr("compared 5 of"));
  // Checksums do not tell whether the other pieces came from this source.
  EXPECT_THAT(
      succeeds("kconv verify c.gguf --source k2 --imatrix moved.gguf --sample 5 --checksums").out,
      HasSubstr("ok as far as checked"));
  expect_refusal("kconv verify a --repair", 2, "name it with --source");
  expect_refusal("kconv verify a --source e.gguf", 3, "is a GGUF");
}

TEST_F(Proof, AnyChangedByteIsCaughtAndMended) {
  const char* wanted = std::getenv("KCONV_BYTE_CHANGES");
  const int count = wanted != nullptr ? std::stoi(wanted) : 30;
  succeeds("kconv extract " + k31() + " out/store");
  succeeds("kconv dequant k3 out/plain --max-shard-size 2M");
  succeeds("kconv quantize k2 out/q.gguf --type Q4_K_M --split-max-tensors 20");
  const std::vector<std::array<std::string, 3>> subjects{
      {"store/", "store", "k31"}, {"plain/", "plain", "k3"}, {"q-", "q.gguf", "k2"}};
  const Hashes whole = hash_tree(path("out"));
  std::mt19937 random(1);
  for (int i = 0; i < count && !HasFailure(); ++i) {
    const auto& [start, artifact, source] = subjects[i % subjects.size()];
    std::vector<std::string> names;
    for (const auto& [name, hash] : whole) {
      // The spine would seldom come up among so many experts.
      if (name.starts_with(start)) {
        names.insert(names.end(), name.ends_with("spine.gguf") ? 50 : 1, name);
      }
    }
    const std::string name = "out/" + names[random() % names.size()];
    const std::string before = read_file(path(name));
    const uint64_t offset =
        random() % (random() % 3 == 0 ? std::min<size_t>(before.size(), 2000) : before.size());
    SCOPED_TRACE(fmt::format("{} at {}", name, offset));
    flip(name, offset, 1 + random() % 255);
    const std::string typed_path = path("out/" + artifact);
    const auto verify = [&](const VerifyOptions& options) {
      return verify_artifact(system_files(), typed_path, options);
    };
    EXPECT_FALSE(verify({.checksums = true}).problems.empty());
    const Verdict verdict =
        verify({.checksums = i % 2 == 0, .source = path(source), .repairs = true});
    EXPECT_EQ(verdict.problems.size(), 0);
    EXPECT_EQ(verdict.repaired.size(), 1);
    EXPECT_TRUE(read_file(path(name)) == before);
  }
  EXPECT_EQ(hash_tree(path("out")), whole);
}

TEST_F(Proof, ARepairWritesOnlyTheBadPiece) {
  succeeds("kconv quantize k2 a.gguf");
  flip("a.gguf", start_of("a.gguf", "blk.1.ffn_up_exps.weight") + 100000);
  EXPECT_THAT(problems("a.gguf --source k2"), ElementsAre("differs blk.1.ffn_up_exps.weight"));
  WatchedFiles files;
  size_t writes = 0;
  files.before = [&](std::string_view operation, const std::string&) {
    writes += operation == "write" ? 1 : 0;
  };
  const Verdict verdict = verify_artifact(
      files, path("a.gguf"), {.checksums = true, .source = path("k2"), .repairs = true});
  EXPECT_EQ(writes, 1);
  EXPECT_EQ(verdict.compared_count, 1);
  succeeds("kconv verify a.gguf --checksums");
}

TEST_F(Proof, AStoppedRepairOfAnEarlierReleasesShortFileIsRepeated) {
  copy_of("stored/release-v1", "old");
  const std::string source = data_path("checkpoints/eos-list/Badger-Tundra-Chat");
  const std::string whole = read_file(path("old/ends.gguf"));
  truncate_file(path("old/ends.gguf"), whole.size() - 100);
  system_files().copy_attributes({.permissions = 0600}, path("old/ends.gguf"));
  WatchedFiles files;
  files.before = [&](std::string_view operation, const std::string&) {
    if (operation == "extend") fail_resource("full");
  };
  const auto repair = [&] {
    verify_artifact(files, path("old/ends.gguf"), {.source = source, .repairs = true});
  };
  EXPECT_EQ(failure_of(ErrorKind::kResource, repair), "full");
  succeeds("kconv verify old/ends.gguf --repair --source " + source);
  EXPECT_EQ(read_file(path("old/ends.gguf")), whole);
  EXPECT_EQ(system_files().status(path("old/ends.gguf")).value_or(FileStatus{}).permissions, 0600);
}

TEST_F(Proof, AFailedRepairCostsAShortFileNeitherItsNameNorItsPermissions) {
  struct ProtectedFiles final : ForwardingFiles {
    ProtectedFiles() : ForwardingFiles(system_files()) {}
    std::unique_ptr<File> open(const std::string& name, Access access) override {
      if (access == Access::kUpdate) fail_resource("read-only");
      return real().open(name, access);
    }
  } read_only;
  WatchedFiles full;
  full.before = [&](std::string_view operation, const std::string&) {
    if (operation == "extend") fail_resource("full");
  };
  const auto failure_on = [&](FileSystem& files) {
    return failure_of(ErrorKind::kResource, [&] {
      verify_artifact(files, path("a.gguf"), {.source = path("k2"), .repairs = true});
    });
  };
  succeeds("kconv quantize k2 a.gguf");
  const std::string whole = read_file(path("a.gguf"));
  truncate_file(path("a.gguf"), whole.size() - 100);
  system_files().copy_attributes({.permissions = 0600}, path("a.gguf"));
  EXPECT_EQ(failure_on(read_only), "read-only");
  EXPECT_TRUE(system_files().status(path("a.gguf")).has_value());
  EXPECT_EQ(failure_on(full), "full");
  succeeds("kconv verify a.gguf --repair --source k2");
  EXPECT_EQ(read_file(path("a.gguf")), whole);
  EXPECT_EQ(system_files().status(path("a.gguf")).value_or(FileStatus{}).permissions, 0600);
}

TEST_F(Proof, MissingShortAndSwappedFilesAreMadeAgain) {
  succeeds("kconv extract k3 s --out-experts x,y");
  const Hashes whole = hash_tree(path());
  remove_path(path("y/L1-E1.bin"));
  truncate_file(path("s/spine.gguf"), 300000);
  write_file(path("x/L2-E0.bin"), read_file(path("x/L2-E2.bin")));
  write_file(path("x/L3-E0.bin"), read_file(path("x/L3-E0.bin")) + "more");
  EXPECT_GE(problems("s --source k3").size(), 4);
  EXPECT_THAT(succeeds("kconv verify s --source k3 --repair").out, HasSubstr("repaired: "));
  EXPECT_EQ(hash_tree(path()), whole);
  remove_path(path("y.kconv"));
  expect_refusal("kconv verify s --source k3 --repair", 2, "nothing beside it says so");
  succeeds("kconv verify s --source k3 --repair --experts x,y");
}

TEST_F(Proof, AnotherSourceIsNamedAndTakenOnlyByForce) {
  const std::string name = "model.layers.1.mlp.experts.3.up_proj.weight_packed";
  copy_of("kimi-k2", "bad");
  patch_tensor(path("bad"), name, "damage");
  succeeds("kconv quantize bad a.gguf --name k2");
  succeeds("kconv quantize k2 good.gguf --name k2");
  const std::string from_bad = read_file(path("a.gguf"));
  EXPECT_THAT(problems("a.gguf --source k2 --repair"),
              ElementsAre("other_source blk.1.ffn_up_exps.weight"));
  EXPECT_TRUE(read_file(path("a.gguf")) == from_bad);
  EXPECT_THAT(typed("kconv verify a.gguf --source k2").out,
              HasSubstr("layers.1.mlp.experts.3.up_proj"));
  succeeds("kconv verify a.gguf --source k2 --repair --force");
  EXPECT_TRUE(read_file(path("a.gguf")) == read_file(path("good.gguf")));
  succeeds("kconv verify a.gguf --checksums");

  replace_in_file(path("k2/config.json"), "50000", "60000");
  EXPECT_THAT(problems("a.gguf --source k2 --repair --force"), ElementsAre("other_source "));
  EXPECT_THAT(problems("a.gguf --source k3"), testing::Each("other_source "));
  EXPECT_TRUE(read_file(path("a.gguf")) == read_file(path("good.gguf")));
}

TEST_F(Proof, AStoreWithoutManifestsIsComparedToo) {
  write_unrecorded_store("s");
  const Hashes whole = hash_tree(path("s"));
  succeeds("kconv verify s --source k3");
  flip("s/experts/L2-E3.bin", 0);
  flip("s/k3-spine.gguf", start_of("s/k3-spine.gguf", "output.weight"));
  EXPECT_THAT(problems("s --source k3 --repair"),
              ElementsAre("differs output.weight", HasSubstr("experts.3.w1.weight_packed")));
  succeeds("kconv verify s --source k3 --repair --force");
  EXPECT_EQ(hash_tree(path("s")), whole);
}

TEST_F(Proof, AnotherToolsArtifactIsJudgedByItsErrors) {
  succeeds("kconv quantize k2 a.gguf --type Q2_K");
  succeeds("kconv quantize k2 b --type int4-g32");
  remove_path(path("a.gguf.kconv"));
  remove_path(path("b.kconv"));
  succeeds("kconv verify a.gguf --source k2");
  succeeds("kconv verify b --source k2");
  expect_refusal("kconv verify a.gguf --source k2 --repair", 2, "has no manifest");

  const RawTensors tensors = gguf_tensors(path("a.gguf"));
  const std::string& experts = tensors.at("blk.1.ffn_up_exps.weight").bytes;
  patch_file(path("a.gguf"), start_of("a.gguf", "blk.1.ffn_up_exps.weight"),
             experts.substr(experts.size() / 2));
  patch_file(path("a.gguf"), start_of("a.gguf", "blk.0.attn_output.weight"),
             std::string(tensors.at("blk.0.attn_output.weight").bytes.size(), '\0'));
  patch_file(path("a.gguf"), start_of("a.gguf", "output_norm.weight"), "\xFF\xFF\xFF\xFF");
  EXPECT_THAT(problems("a.gguf --source k2"),
              testing::UnorderedElementsAre("large_error blk.0.attn_output.weight",
                                            "large_error blk.1.ffn_up_exps.weight",
                                            "large_error output_norm.weight"));
  truncate_file(path("a.gguf"), 1000000);
  EXPECT_THAT(problems("a.gguf --source k2"), ElementsAre("malformed "));
}

constexpr const char* kSecondShard = "model-00002-of-000003.safetensors";

TEST_F(Proof, ADownloadIsCheckedByTheHashesBesideIt) {
  write_download_records(path("k2"));
  EXPECT_EQ(succeeds("kconv verify k2 --checksums --json").json()["basis"].text(), "download");
  patch_file(path("k2/") + kSecondShard, 1000000, std::string(4096, '\0'));
  replace_in_file(path("k2/config.json"), "50000", "50001");
  remove_path(path("k2/model-00003-of-000003.safetensors"));
  remove_path(path("k2/golden.safetensors"));
  EXPECT_THAT(problems("k2 --checksums"),
              ElementsAre("bad_checksum ", "bad_checksum ", "missing "));
  EXPECT_THAT(typed("kconv verify k2 --checksums").out,
              HasSubstr(fmt::format(
                  "hf download OWNER/MODEL config.json {} model-00003-of-000003.safetensors "
                  "--revision {} --local-dir {} --force-download",
                  kSecondShard, kCommit, path("k2"))));
  succeeds("kconv verify k2/model-00001-of-000003.safetensors --checksums");
  expect_refusal("kconv verify k3 --checksums", 3, "no download has left hashes");
}

TEST_F(Proof, ACachedDownloadIsCheckedByItsLinksAndItsListing) {
  const std::string snapshot = add_to_cache(path("k2"), path("hub"), "org--name", kCommit);
  // The second link leads to a name that looks like a SHA-256, and is not.
  const std::string blob = system_files().follow_links(snapshot + "/" + kSecondShard);
  const std::string shared = path("hub/blobs/aa/" + std::string(64, 'a'));
  write_file(shared, read_file(blob));
  remove_path(blob);
  link_file(shared, blob, true);
  succeeds("kconv verify hub/models--org--name --checksums");

  write_file(
      fmt::format("{}/../../trees/{}.json", snapshot, kCommit),
      fmt::format(
          R"({{"files": {{"{}": {{"size": 135, "blob_id": "{}", "lfs_sha256": "{}", "lfs_size": 2410528}}}}}})",
          kSecondShard, kCommit, sha256(bytes_of(read_file(shared)))));
  succeeds("kconv verify hub/models--org--name --checksums");
  truncate_file(shared, 100);
  EXPECT_THAT(problems("hub/models--org--name --checksums"), ElementsAre("wrong_size "));
  EXPECT_THAT(typed("kconv verify hub/models--org--name --checksums --json")
                  .json()["download_command"]
                  .text(),
              testing::StartsWith(fmt::format("hf download org/name {} --revision", kSecondShard)));
}

}  // namespace
}  // namespace kconv
