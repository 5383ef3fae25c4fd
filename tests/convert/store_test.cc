#include "convert/stages/resident.h"
#include "formats/store_location.h"
#include "formats/vocabulary/vocabulary.h"
#include "tests/support/stores.h"
#include "tests/support/tensors.h"
#include "tests/support/watched_files.h"

namespace kconv {
namespace {

constexpr uint64_t kSpineDataBytes = 899'392;
constexpr uint64_t kHoleBytes = 522'240;

class Extract : public StoreTest {
 protected:
  void expect_reference_data(const std::string& spine, uint64_t hole_bytes = kHoleBytes) const {
    const std::string bytes = read_file(spine);
    const Bytes tail = bytes_of(bytes).last(kSpineDataBytes + hole_bytes);
    EXPECT_EQ(sha256(tail.first(kSpineDataBytes)), reference("")["spine-data"]);
    EXPECT_EQ(std::ranges::count(tail.last(hole_bytes), 0), hole_bytes);
  }

  Spine spine_at(const std::string& name) const {
    return Spine(read_gguf(system_files(), path(name)));
  }

  // The operation fails once it has succeeded `count` times on a path that has `part`.
  void fail_after(size_t count, std::string_view operation, std::string_view part) {
    files_.before = [=](std::string_view now, const std::string& where) mutable {
      if (now == operation && where.find(part) != std::string::npos && count-- == 0) {
        fail_resource("{}: failed", where);
      }
    };
  }

  WatchedFiles files_;
};

TEST_F(Extract, WritesTheReferenceToolsBytesInOnePass) {
  extract(k31(), path("out"));
  EXPECT_EQ(reference("experts/").size(), 160);
  EXPECT_EQ(hash_tree(path("out/experts")), reference("experts/"));
  EXPECT_EQ(hash_tree(path("out"))["k31-indexer.bin"], reference("")["k31-indexer.bin"]);
  EXPECT_EQ(list_tree(path("out")).size(), 163);
  expect_reference_data(path("out/spine.gguf"));
  EXPECT_EQ(spine_at("out/spine.gguf").keys.primary_folder, path("out/experts"));
  EXPECT_LT(system_files().status(path("out/spine.gguf")).value_or(FileStatus{}).allocated_bytes,
            1'000'000);

  const Json description = Json::parse(read_file(path("out/k31-indexer.json")), "");
  EXPECT_EQ(description["config_dsa"]["text_config.dsa_config.index_topk"].count(), 8);
  EXPECT_EQ(description["layers"]["5"]["wk.weight"]["sha256"].text(),
            sha256(bytes_of(read_tensors(k31())
                                .at("language_model.model.layers.5.self_attn.indexer.wk.weight")
                                .bytes)));
}

TEST_F(Extract, MetaKeepsTheSettingsThatATokenizerHasInOlderFiles) {
  const std::string folder = copy_of("kimi-k3", "source");
  write_file(folder + "/special_tokens_map.json", R"({"eot_token": "[PAD]"})");
  const Checkpoint checkpoint(system_files(), folder);
  run_job(system_files(), plan_meta(StoreSource(checkpoint), path("meta")), {});
  const Checkpoint kept(system_files(), path("meta"), path("source"));
  const uint64_t tokens = config_of(checkpoint).size("vocab_size");
  const auto ids = read_vocabulary(kept, tokens).special_ids;
  EXPECT_EQ(ids, read_vocabulary(checkpoint, tokens).special_ids);
  EXPECT_EQ(ids.at("eot"), ids.at("padding"));
}

TEST_F(Extract, WritesMetaAndResidentTensorsThatMakeTheSameSpine) {
  const Checkpoint checkpoint(system_files(), k3_);
  const StoreSource source(checkpoint);
  run_jobs(system_files(),
           std::array{plan_meta(source, path("meta")), plan_resident(source, path("resident"))},
           {});
  EXPECT_EQ(hash_tree(path("resident")), reference("resident/"));
  EXPECT_EQ(hash_tree(path("meta"))["tensor_inventory_offsets.json"],
            reference("meta/").begin()->second);
  const FileStatus copy = system_files().status(path("meta/config.json")).value_or(FileStatus{});
  EXPECT_EQ(copy.modified_ns, checkpoint.inputs().front()->status.modified_ns);
  EXPECT_EQ(copy.permissions, checkpoint.inputs().front()->status.permissions);

  const auto from_resident = [&](const std::string& out, const SpineOptions& options) {
    const Checkpoint kept(system_files(), path("meta"), path("resident/tensors"));
    run_job(system_files(), plan_spine(StoreSource(kept), path(out), options), {});
  };
  from_resident("a.gguf", {.primary_folder = "x"});
  write_spine(k3_, path("b.gguf"), {.primary_folder = "x"});
  EXPECT_TRUE(read_file(path("a.gguf")) == read_file(path("b.gguf")));

  const std::string name = "language_model.model.layers.4.self_attn.dt_bias";
  truncate_file(path("resident/tensors/" + name), 4);
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { from_resident("c.gguf", {}); }),
              HasSubstr(name + ": has 4 bytes, expected 512"));
  remove_path(path("resident/tensors/" + name));
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { from_resident("c.gguf", {}); }),
              HasSubstr(name + "\" has no file"));
  from_resident("c.gguf", {.layers = 2, .skips_embedding = true});
  const GgufModel small = read_gguf(system_files(), path("c.gguf"));
  EXPECT_EQ(small.tensors.size(), 3 + (6 + 14 + 3) + (6 + 14 + 8) + 3);
  EXPECT_EQ(small.metadata.count("kimi-k3.block_count"), 6);
}

TEST_F(Extract, ChecksForHolesBeforeWritingAndCanDoWithout) {
  files_.pretends_no_holes = true;
  EXPECT_THAT(failure_of(ErrorKind::kResource, [&] { extract(k3_, path("out"), {}, {}, files_); }),
              HasSubstr("has no holes"));
  EXPECT_THAT(list_tree(path()), IsEmpty());
  extract(k3_, path("out"), {.is_compact = true}, {}, files_);
  expect_reference_data(path("out/spine.gguf"), 0);
  const uint64_t size = read_file(path("out/spine.gguf")).size();
  EXPECT_THAT(
      read_file(path("out/spine.gguf.sparse.json")),
      testing::StartsWith(fmt::format(R"({{"real_bytes": {}, "sparse_bytes": {}, "note": "run: )",
                                      size, size + kHoleBytes)));
}

TEST_F(Extract, RefusesWeightsAndSettingsThatASpineCannotHold) {
  const std::string source = copy_of("kimi-k3");
  const auto failure = [&] {
    return failure_of(ErrorKind::kInput, [&] { write_spine(source, path("a.gguf"), {}); });
  };
  patch_tensor(source, "language_model.lm_head.weight", "\xC0\x7F");
  EXPECT_THAT(failure(), HasSubstr("lm_head.weight\" holds NaN"));
  patch_tensor(source, "language_model.lm_head.weight", "\x01\x4C");
  EXPECT_THAT(failure(), HasSubstr("too large for Q8_0"));
  replace_in_file(source + "/config.json", "\"situ\"", "\"silu\"");
  EXPECT_THAT(failure(), HasSubstr("hidden_act"));
  write_file(source + "/model-00002-of-000003.safetensors.incomplete", "");
  EXPECT_THAT(failure(), HasSubstr("still being downloaded"));
  EXPECT_FALSE(exists(path("a.gguf")));
}

TEST_F(Extract, PublishesTheSpineLastAndResumesIt) {
  fail_after(0, "rename", "/spine.gguf");
  failure_of(ErrorKind::kResource, [&] { extract(k3_, path("out"), {}, {}, files_); });
  EXPECT_EQ(list_tree(path("out/experts")).size(), 160);
  EXPECT_GT(extract(k3_, path("out")).resumed_bytes, kSpineDataBytes);
  expect_reference_data(path("out/spine.gguf"));
  EXPECT_EQ(list_tree(path("out")).size(), 161);
}

TEST_F(Extract, SpreadsExpertsByShareWithoutASecondCopy) {
  const ExtractOptions options{.placement = {{path("a/x"), path("b/x"), path("a/x"), path("a/x")}}};
  extract(k3_, path("out"), options);
  Hashes all = hash_tree(path("a/x"));
  EXPECT_EQ(all.size(), 120);
  all.merge(hash_tree(path("b/x")));
  EXPECT_EQ(all, reference("experts/"));
  EXPECT_EQ(list_tree(path("b/x")).size(), 40);
  EXPECT_THAT(list_tree(path("out")), ElementsAre("spine.gguf"));
  EXPECT_EQ(spine_at("out/spine.gguf").keys.second_folder, path("b/x"));
  EXPECT_TRUE(extract(k3_, path("out"), options).was_finished);
  EXPECT_THAT(
      failure_of(ErrorKind::kUsage, [&] { extract_experts(k3_, {.placement = {{path("b/x")}}}); }),
      HasSubstr("one of the expert folders of"));
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { extract(k3_, path("other"), options); }),
              HasSubstr("--force"));
}

TEST_F(Extract, LeavesAMovedStoreFinished) {
  extract(k3_, path("here/out"));
  move_path(path("here"), path("there"));
  EXPECT_TRUE(extract(k3_, path("there/out")).was_finished);
}

TEST_F(Extract, KeepsAnExpertFolderCleanEvenIfItIsAMountPoint) {
  size_t inside = 0;
  files_.before = [&](std::string_view operation, const std::string& where) {
    inside += operation == "create" && where.starts_with(path("x/")) ? 1 : 0;
  };
  extract_experts(k3_, {.layers = IndexRange{1, 4}, .placement = {{path("x")}}}, {}, files_);
  EXPECT_EQ(inside, 0);
  files_.pretended_mount_point = path("x");
  extract_experts(k3_, {.placement = {{path("x")}}}, {}, files_);
  EXPECT_EQ(inside, 32);
  EXPECT_EQ(hash_tree(path("x")), reference("experts/"));
}

TEST_F(Extract, DoesNotTrustAFileForItsSize) {
  const ExtractOptions options{.placement = {{path("x")}}};
  write_file(path("x/L1-E0.bin"), std::string(3264, '\0'));
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { extract_experts(k3_, options); }),
              HasSubstr("already exists"));
  extract_experts(k3_, options, {.force = true});
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { extract_experts(successor(), options); }),
              HasSubstr("has changed since"));
  EXPECT_EQ(hash_tree(path("x")), reference("experts/"));
}

TEST_F(Extract, ReplacesInEveryHomeWithLittleSpaceAndFinishesOnARerun) {
  extract_experts(k3_, {.placement = {{path("a"), path("b")}}});
  write_file(path("b/L1-E0.bin"), read_file(path("a/L1-E0.bin")));
  write_file(path("a/L1-E2.bin.part"), "");
  extract_experts(successor(), {.placement = {{path("new")}}});

  const ExtractOptions options{.placement = {.replaced_folders = {path("a"), path("b")}}};
  fail_after(40, "rename", "/b/L");
  failure_of(ErrorKind::kResource, [&] { extract_experts(successor(), options, {}, files_); });
  EXPECT_THAT(
      failure_of(ErrorKind::kUsage, [&] { extract_experts(k3_, {.placement = {{path("a")}}}); }),
      HasSubstr("unfinished job"));
  EXPECT_GT(extract_experts(successor(), options).resumed_bytes, 0);
  Hashes expected = hash_tree(path("new"));
  for (const auto& [home, count] : {std::pair("a", 80), std::pair("b", 81)}) {
    EXPECT_EQ(list_tree(path(home)).size(), count);
    for (const auto& [name, hash] : hash_tree(path(home))) EXPECT_EQ(hash, expected[name]) << name;
  }
  EXPECT_TRUE(extract_experts(successor(), options).was_finished);

  const JobOptions dry{.is_dry_run = true};
  EXPECT_LT(
      extract_experts(k3_, {.placement = {.replaced_folders = {path("new")}}}, dry).needed_bytes,
      extract_experts(k3_, {.placement = {{path("fresh")}}}, dry).needed_bytes);
}

TEST_F(Extract, WithdrawsTheOldSpineBeforeReplacingAnyExpert) {
  extract(k3_, path("out"));
  const ExtractOptions options{.placement = {.replaced_folders = {path("out/experts")}}};
  fail_after(0, "rename", "/experts/");
  failure_of(ErrorKind::kResource, [&] { extract(successor(), path("out"), options, {}, files_); });
  EXPECT_FALSE(exists(path("out/spine.gguf")));
  extract(successor(), path("out"), options);
  const Hashes replaced = hash_tree(path("out"));
  remove_path(path("out"));
  extract(successor(), path("out"));
  EXPECT_EQ(replaced, hash_tree(path("out")));
}

TEST_F(Extract, WillNotReplaceAnotherModelsExperts) {
  extract_experts(k3_, {.placement = {{path("x")}}});
  EXPECT_THAT(failure_of(ErrorKind::kUsage,
                         [&] {
                           extract_experts(data_path("kimi-k2"),
                                           {.placement = {.replaced_folders = {path("x")}}});
                         }),
              HasSubstr("is not an expert of this model"));
  EXPECT_EQ(hash_tree(path("x")), reference("experts/"));
}

TEST_F(Extract, WritesK2sPlanesInOrderFromAnyShard) {
  extract(data_path("kimi-k2"), path("out"));
  const RawTensors source = read_tensors(data_path("kimi-k2"));
  EXPECT_EQ(list_tree(path("out/experts")).size(), 24);
  for (const auto& [layer, expert] : {std::pair(1, 7), std::pair(2, 10)}) {
    std::string expected;
    for (const char* role : {"gate", "down", "up"}) {
      const std::string module =
          fmt::format("model.layers.{}.mlp.experts.{}.{}_proj.weight", layer, expert, role);
      expected += source.at(module + "_packed").bytes + source.at(module + "_scale").bytes;
    }
    EXPECT_TRUE(read_file(path(fmt::format("out/experts/L{}-E{}.bin", layer, expert))) == expected);
  }
}

TEST_F(Extract, SelectionsAddUp) {
  const std::string source = data_path("kimi-k2");
  extract(source, path("out"), {.layers = IndexRange{2, 2}, .experts = IndexRange{3, 4}});
  EXPECT_THAT(list_tree(path("out")), ElementsAre("experts/L2-E3.bin", "experts/L2-E4.bin"));
  extract(source, path("out"), {.layers = IndexRange{1, 1}});
  EXPECT_FALSE(exists(path("out/spine.gguf")));
  EXPECT_EQ(extract(source, path("out"), {.layers = IndexRange{2, 2}}).resumed_bytes, 2 * 110'592);
  const Hashes in_parts = hash_tree(path("out"));
  EXPECT_TRUE(extract(source, path("out")).was_finished);
  extract(source, path("out"), {}, {.force = true});
  EXPECT_EQ(hash_tree(path("out")), in_parts);
  EXPECT_THAT(failure_of(ErrorKind::kUsage,
                         [&] { extract(source, path("out"), {.layers = IndexRange{0, 1}}); }),
              HasSubstr("within 1-2"));
}

TEST_F(Extract, RefusesNanScalesAndUnpackedExperts) {
  const std::string scales =
      "language_model.model.layers.3.block_sparse_moe.experts.5.w2.weight_scale";
  patch_tensor(copy_of("kimi-k3"), scales, "\xFF");
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { extract(path("source"), path("a")); }),
              HasSubstr(scales + "\" holds NaN"));
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { dequant(path("source"), path("b")); }),
              HasSubstr(scales + "\" holds NaN"));
  dequant(data_path("kimi-k3"), path("plain"));
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { extract(path("plain"), path("c")); }),
              HasSubstr("packed weights"));
}

}  // namespace
}  // namespace kconv
