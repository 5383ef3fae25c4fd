#include "formats/crc_table.h"
#include "tests/support/stores.h"
#include "tests/support/tensors.h"
#include "tests/support/watched_files.h"
#include "verify/verify.h"

namespace kconv {
namespace {

class VerifyStore : public StoreTest {
 protected:
  Verdict verdict(const std::string& name, const VerifyOptions& options = {}) const {
    return verify_artifact(system_files(), path(name), options);
  }
  // Each as "kind path".
  std::vector<std::string> problems(const std::string& name,
                                    const VerifyOptions& options = {}) const {
    std::vector<std::string> found;
    for (const Problem& problem : verdict(name, options).problems) {
      found.push_back(
          fmt::format("{} {}", name_of(problem.kind), problem.path.substr(path().size())));
    }
    return found;
  }
};

// One bit at a time, from the definition.
uint32_t plain_crc32c(std::string_view bytes) {
  uint32_t crc = UINT32_MAX;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (0x82F63B78 * (crc & 1));
  }
  return ~crc;
}

TEST_F(VerifyStore, FindsTheGeometryOfAStoreThatOtherToolsMade) {
  write_unrecorded_store("s");
  const std::array names{"s", "s/experts", "s/k3-spine.gguf"};
  for (const char* name : names) EXPECT_THAT(problems(name), IsEmpty()) << name;
  move_path(path("s/experts/L5-E31.bin"), path("s/experts/L5-E31.bin.part"));
  const auto expected =
      ElementsAre("missing s/experts/L5-E31.bin", "stray s/experts/L5-E31.bin.part");
  for (const char* name : names) EXPECT_THAT(problems(name), expected) << name;

  truncate_file(path("s/k3-spine.gguf"), 1'000'000);
  EXPECT_THAT(problems("s"), testing::Contains("wrong_size s/k3-spine.gguf"));
  truncate_file(path("s/k3-spine.gguf"), 500'000);
  EXPECT_THAT(problems("s"), testing::Contains("malformed s/k3-spine.gguf"));
  remove_path(path("s/k3-spine.gguf"));
  EXPECT_THAT(problems("s/experts"), expected);
  remove_path(path("s/meta"));
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { problems("s"); }), HasSubstr("--preset"));
}

TEST_F(VerifyStore, NamesASpineThatIsDamagedOrGoneAndStillChecksTheIndexer) {
  extract(k31(), path("s"));
  EXPECT_THAT(problems("s", {.new_crc_table = path("sums")}), IsEmpty());
  remove_path(path("s.kconv"));
  truncate_file(path("s/spine.gguf"), 1'000);
  EXPECT_THAT(problems("s"), ElementsAre("malformed s/spine.gguf"));

  remove_path(path("s/spine.gguf"));
  const VerifyOptions options{.checksums = true, .crc_table = path("sums")};
  EXPECT_THAT(problems("s", options), IsEmpty());
  EXPECT_THAT(verdict("s", options).warnings, ElementsAre(HasSubstr("has no spine")));
  patch_file(path("s/k31-indexer.bin"), 5'000, "damage");
  EXPECT_THAT(problems("s", options), ElementsAre("bad_checksum s/k31-indexer.bin"));
}

TEST_F(VerifyStore, FollowsExpertsFromHomeToHome) {
  extract(k31(), path("s"), {.placement = {{path("a"), path("b"), path("c")}}});
  move_path(path("c/L1-E2.bin"), path("a/L1-E2.bin"));
  write_file(path("b/L1-E0.bin"), read_file(path("a/L1-E0.bin")));
  const std::array names{"s", "s/spine.gguf", "a", "c"};
  for (const char* name : names) {
    EXPECT_THAT(problems(name, {.checksums = true}), IsEmpty()) << name;
  }

  patch_file(path("b/L1-E0.bin"), 7, "damage");
  patch_file(path("s/spine.gguf"), 500'000, "damage");
  patch_file(path("s/k31-indexer.bin"), 5'000, "damage");
  remove_path(path("c/L1-E5.bin"));
  for (const char* name : names) {
    EXPECT_THAT(problems(name, {.checksums = true}),
                ElementsAre("bad_checksum s/spine.gguf", "bad_checksum s/k31-indexer.bin",
                            "missing c/L1-E5.bin", "bad_checksum b/L1-E0.bin"))
        << name;
  }
}

TEST_F(VerifyStore, AddsUpFoldersThatWereExtractedApart) {
  extract_experts(k3_, {.layers = IndexRange{1, 2}, .placement = {{path("a")}}});
  extract_experts(k3_, {.layers = IndexRange{3, 5}, .placement = {{path("b")}}});
  write_spine(k3_, path("spine.gguf"), {path("a"), path("b")});
  EXPECT_THAT(problems("spine.gguf", {.checksums = true}), IsEmpty());
  EXPECT_THAT(problems("a", {.homes = {path("b")}}), IsEmpty());
  EXPECT_THAT(problems("a"), ElementsAre("unfinished a"));
  remove_path(path("b/L4-E4.bin"));
  EXPECT_THAT(problems("spine.gguf"), ElementsAre("missing b/L4-E4.bin"));
}

TEST_F(VerifyStore, ChecksACopyAndNotItsOriginal) {
  extract(k3_, path("old/s"));
  for (const std::string& name : list_tree(path("old"))) {
    write_file(path("new/" + name), read_file(path("old/" + name)));
  }
  EXPECT_THAT(problems("new/s", {.checksums = true}), IsEmpty());
  EXPECT_THAT(verdict("old/s").warnings, IsEmpty());
  EXPECT_THAT(verdict("new/s").warnings, ElementsAre(HasSubstr("a copy filled in its hole")));
  remove_path(path("new/s/experts/L2-E2.bin"));
  EXPECT_THAT(problems("new/s/spine.gguf"), ElementsAre("missing new/s/experts/L2-E2.bin"));
  remove_path(path("new/s.kconv"));
  EXPECT_THAT(problems("new/s/spine.gguf"), ElementsAre("missing new/s/experts/L2-E2.bin"));
}

TEST_F(VerifyStore, AcceptsACompactSpineAtEitherLength) {
  extract(k3_, path("s"), {.is_compact = true});
  EXPECT_THAT(problems("s", {.checksums = true}), IsEmpty());
  EXPECT_THAT(verdict("s").warnings, ElementsAre(HasSubstr("truncate -s")));
  truncate_file(path("s/spine.gguf"), read_file(path("s/spine.gguf")).size() + 522'240);
  EXPECT_THAT(problems("s", {.checksums = true}), IsEmpty());
  EXPECT_THAT(verdict("s").warnings, IsEmpty());
}

TEST_F(VerifyStore, DetectsEveryStageOfAReplacementFromEveryPart) {
  extract(k3_, path("s"), {.placement = {{path("s/experts"), path("b")}}});
  ExtractOptions options{.placement = {.replaced_folders = {path("s/experts"), path("b")}}};
  const auto expect_everywhere = [&](std::string_view kind) {
    for (const char* name : {"s", "s/spine.gguf", "s/experts", "b"}) {
      EXPECT_THAT(problems(name), testing::Contains(testing::StartsWith(std::string(kind))))
          << name;
    }
  };
  WatchedFiles files;
  files.before = [&](std::string_view operation, const std::string& where) {
    if (operation == "rename" && where.ends_with("L3-E3.bin")) fail_resource("failed");
  };
  failure_of(ErrorKind::kResource, [&] { extract_experts(successor(), options, {}, files); });
  expect_everywhere("unfinished");

  remove_path(path("s/experts.kconv.journal"));
  options.layers = IndexRange{1, 4};
  extract_experts(successor(), options);
  expect_everywhere("unfinished");

  options.layers.reset();
  extract_experts(successor(), options);
  EXPECT_THAT(problems("b", {.checksums = true}), IsEmpty());
  EXPECT_THAT(problems("s"), ElementsAre("mixed s"));
  extract(successor(), path("s"), options);
  for (const char* name : {"s", "s/experts", "b"}) {
    EXPECT_THAT(problems(name, {.checksums = true}), IsEmpty()) << name;
  }
}

TEST_F(VerifyStore, SeesAReplacementUnderEveryNameAndBasis) {
  extract_experts(k3_, {.placement = {{path("drive/e")}}});
  write_spine(k3_, path("s/spine.gguf"), {"experts"});
  link_file(path("drive/e"), path("s/experts"), true);
  WatchedFiles files;
  files.before = [&](std::string_view operation, const std::string& where) {
    if (operation == "rename" && where.ends_with("L3-E3.bin")) fail_resource("failed");
  };
  const ExtractOptions options{.placement = {.replaced_folders = {path("s/experts")}}};
  failure_of(ErrorKind::kResource,
             [&] { extract_experts(successor(), options, {.manifest = path("m")}, files); });
  for (const char* name : {"s", "s/experts", "drive/e"}) {
    EXPECT_THAT(problems(name), ElementsAre(testing::StartsWith("unfinished"))) << name;
    EXPECT_THAT(problems(name, {.geometry = ExpertGeometry{1, 6, 32, 3264}}),
                ElementsAre(testing::StartsWith("unfinished")))
        << name;
  }
}

TEST_F(VerifyStore, TellsAFineTuneFromItsBase) {
  const std::string tuned = copy_of("kimi-k3");
  patch_tensor(tuned, "language_model.model.norm.weight", "\x80\x3F\x80\x3F");
  extract_experts(k3_, {.placement = {{path("e")}}});
  write_spine(tuned, path("a.gguf"), {"e"});
  EXPECT_THAT(problems("a.gguf"), ElementsAre("mixed a.gguf"));
  extract_experts(tuned, {.placement = {.replaced_folders = {path("e")}}});
  EXPECT_THAT(problems("a.gguf", {.checksums = true}), IsEmpty());
}

TEST_F(VerifyStore, AcceptsAStoreThatWasMendedInPartOrMovedFromItsManifest) {
  extract(k3_, path("s"));
  move_path(path("s"), path("t"));
  EXPECT_THAT(problems("t", {.checksums = true, .manifest = path("s.kconv")}), IsEmpty());
  move_path(path("t"), path("s"));
  extract_experts(
      k3_, {.layers = IndexRange{1, 1}, .placement = {.replaced_folders = {path("s/experts")}}});
  EXPECT_THAT(problems("s", {.checksums = true}), IsEmpty());
}

TEST_F(VerifyStore, AcceptsAStoreWhosePartsWereAllReplacedOneByOne) {
  extract(k3_, path("s"));
  extract_experts(successor(), {.placement = {.replaced_folders = {path("s/experts")}}});
  remove_path(path("s/spine.gguf"));
  write_spine(successor(), path("s/spine.gguf"), {"experts"});
  EXPECT_THAT(problems("s", {.checksums = true}), IsEmpty());
}

TEST_F(VerifyStore, NoticesAHomeThatAReplacementLeftOut) {
  extract_experts(k3_, {.placement = {{path("a"), path("b")}}});
  extract_experts(successor(), {.placement = {{path("a")}, {path("a")}}});
  EXPECT_THAT(problems("b"), ElementsAre("mixed b"));
}

TEST_F(VerifyStore, WritesAndChecksTheCrcTable) {
  write_unrecorded_store("s");
  EXPECT_THAT(problems("s", {.new_crc_table = path("sums")}), IsEmpty());
  ASSERT_EQ(plain_crc32c("123456789"), 0xE3069283);
  std::string expected = "K3SUMS1\n";
  for (const uint64_t field : {3264, 1632, 160}) append_scalar(expected, field);
  for (uint32_t i = 0; i < 160; ++i) {
    const std::string file =
        read_file(path(fmt::format("s/experts/L{}-E{}.bin", 1 + i / 32, i % 32)));
    for (const uint32_t field : {1 + i / 32, i % 32, plain_crc32c(file.substr(0, 1632)),
                                 plain_crc32c(file.substr(1632))}) {
      append_scalar(expected, field);
    }
  }
  EXPECT_TRUE(read_file(path("sums")) == expected);
  EXPECT_THAT(
      failure_of(ErrorKind::kUsage, [&] { problems("s", {.new_crc_table = path("sums")}); }),
      HasSubstr("--force"));

  CrcTable table = CrcTable::read(system_files(), path("sums"));
  table.records.erase({2, 9});
  table.write(system_files(), path("sums"));
  system_files().make_directories(path("bare"));
  move_path(path("s/experts"), path("bare/x"));
  patch_file(path("bare/x/L3-E1.bin"), 3000, "damage");
  remove_path(path("bare/x/L1-E1.bin"));
  EXPECT_THAT(problems("bare/x", {.crc_table = path("sums")}),
              ElementsAre("missing bare/x/L1-E1.bin", "unlisted bare/x/L2-E9.bin",
                          "bad_checksum bare/x/L3-E1.bin"));
  truncate_file(path("sums"), 100);
  failure_of(ErrorKind::kInput, [&] { problems("bare/x", {.crc_table = path("sums")}); });
}

TEST_F(VerifyStore, MakesNoTableOfDamagedExperts) {
  extract(k3_, path("s"));
  patch_file(path("s/experts/L3-E1.bin"), 3000, "damage");
  EXPECT_THAT(problems("s", {.new_crc_table = path("sums")}),
              ElementsAre("bad_checksum s/experts/L3-E1.bin"));
  EXPECT_FALSE(exists(path("sums")));
}

}  // namespace
}  // namespace kconv
