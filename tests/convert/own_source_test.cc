// A source that kconv wrote is checked against its manifest.
#include <filesystem>

#include "convert/executor/zero_report.h"
#include "tests/convert/downloaded.h"

namespace kconv {
namespace {

class OwnSource : public Downloaded {
 protected:
  static constexpr const char* kTensor = "model.layers.2.mlp.experts.3.up_proj.weight";

  OwnSource() { succeeds("kconv dequant k2 bf --max-shard-size 1M"); }

  void expect_tensor_named(const std::string& command, const std::string& tensor = kTensor) const {
    const Outcome outcome = typed("kconv " + command);
    EXPECT_EQ(outcome.status, 3) << command;
    EXPECT_THAT(outcome.err, HasSubstr("wrong checksum for \"" + tensor + "\"; repair it, or if"));
  }
  void repair() const { succeeds("kconv verify bf --checksums --repair --source k2"); }
};

TEST_F(OwnSource, ADamagedTensorIsNamedAndTheSameCommandGoesOnOnceItIsRepaired) {
  const auto command = [](const std::string& out) {
    return fmt::format("quantize bf {}/a.gguf --split-max-tensors 30", out);
  };
  succeeds("kconv " + command("clean"));
  // The last goes into the plan, and the one before is a NaN.
  for (const auto& [tensor, bytes] :
       {std::pair{kTensor, "a<a<"}, {kTensor, "\xFF\xFF\xFF\xFF"}, {"model.norm.weight", "a<a<"}}) {
    remove_path(path("out"));
    patch_tensor(path("bf"), tensor, bytes);
    expect_tensor_named(command("out"), tensor);
    EXPECT_NE(typed("kconv verify out/a.gguf").status, 0);
    repair();
    succeeds("kconv " + command("out"));
    Hashes made = hash_tree(path("out"));
    made["a.gguf.kconv"] = hash_tree(path("clean"))["a.gguf.kconv"];
    EXPECT_EQ(made, hash_tree(path("clean"))) << tensor;
  }
}

TEST_F(OwnSource, PartsAndTheirJoinLeaveNoHole) {
  patch_tensor(path("bf"), kTensor, "a<a<");
  const std::string command = "dequant bf a --max-shard-size 2M";
  const auto part = [&](int number) {
    return typed(fmt::format("kconv {} --part {}/2", command, number)).status;
  };
  EXPECT_THAT((std::array{part(1), part(2)}), testing::UnorderedElementsAre(0, 3));
  expect_tensor_named(command);
  repair();
  succeeds("kconv " + command);
  succeeds("kconv verify a --source bf");
}

TEST_F(OwnSource, SplitsMayHaveOtherKeysButNoOtherTensors) {
  succeeds("kconv quantize k2 m.gguf --no-tensor-first-split --split-max-tensors 1000");
  const std::string first = "m-00001-of-00002.gguf";
  succeeds("kconv edit " + first + " --override-kv general.name=str:mine");
  replace_in_file(path(first), "mine", "ours");
  succeeds("kconv merge " + first + " good.gguf");
  const GgufModel model = read_gguf(system_files(), path(first));
  const GgufTensor& last = model.tensors.back();
  patch_file(last.data.input->path, last.data.end_bytes() - 6, "damage");
  expect_tensor_named("merge " + first + " bad.gguf", last.name);
  EXPECT_FALSE(exists(path("bad.gguf")));
  remove_path(path("m.gguf.kconv"));
  succeeds("kconv merge " + first + " bad.gguf");
}

TEST_F(OwnSource, ASplitOfAnotherSizeMustStillHaveItsTensors) {
  const auto take_first_split = [&](const std::string& source) {
    succeeds(fmt::format("kconv quantize {} new/m.gguf --split-max-tensors 30 --force --name {}",
                         source, std::string(99, 'x')));
    const std::string first = list_tree(path("new")).front();
    write_file(path(first), read_file(path("new/" + first)));
  };
  succeeds("kconv quantize k2 m.gguf --split-max-tensors 30");
  take_first_split("k2");
  succeeds("kconv merge m.gguf good.gguf");
  patch_tensor(copy_of("kimi-k2", "tuned"), "model.layers.0.input_layernorm.weight", "a<");
  take_first_split("tuned");
  expect_tensor_named("merge m.gguf bad.gguf", "blk.0.attn_norm.weight");
}

TEST_F(OwnSource, AnEditedConfigConverts) {
  replace_in_file(path("bf/config.json"), "  ", "\t ");
  succeeds("kconv quantize bf a.gguf");
}

TEST_F(OwnSource, AChangedConfigOrHeaderIsNamedAndIsNotPlainOk) {
  succeeds("kconv quantize bf m.gguf");
  replace_in_file(path("bf/config.json"), "rope_theta", "rope_thetA");
  replace_in_file(path("m.gguf"), "rope.freq_base", "rope.freq_basE");
  for (const auto& [command, verify, file] :
       {std::tuple{"dequant bf a", "a --source bf", "bf/config.json"},
        {"merge m.gguf n.gguf", "n.gguf --source m.gguf", "m.gguf"}}) {
    const std::string warning = fmt::format("{}: is not as kconv wrote it", file);
    EXPECT_THAT(succeeds(fmt::format("kconv {}", command)).err, HasSubstr(warning));
    const Outcome verified = succeeds(fmt::format("kconv verify {}", verify));
    EXPECT_THAT(verified.out + verified.err, HasSubstr(warning));
  }
}

TEST_F(OwnSource, AChangedConfigIsNamedThoughAnotherInputIsADownload) {
  write_file(path("fetched/chat_template.jinja"), "{{ messages }}");
  write_download_records(path("fetched"));
  std::filesystem::create_symlink(path("fetched/chat_template.jinja"), path("bf/fetched.jinja"));
  replace_in_file(path("bf/config.json"), "rope_theta", "rope_thetA");
  const auto names_it = HasSubstr("bf/config.json: is not as kconv wrote it");
  EXPECT_THAT(succeeds("kconv dequant bf a").err, names_it);
  EXPECT_THAT(succeeds("kconv verify a --source bf").out, names_it);
}

TEST_F(OwnSource, ADamagedModuleNeitherConvertsNorMends) {
  const std::string weights = "/2_Dense/model.safetensors";
  write_file(path("bf/modules.json"), R"([{"path": "2_Dense"}])");
  write_file(path("bf") + weights, "weights");
  succeeds("kconv dequant bf own");
  succeeds("kconv dequant own good");
  write_file(path("own") + weights, "damaged");
  const Outcome refused = typed("kconv dequant own bad");
  EXPECT_EQ(refused.status, 3);
  EXPECT_THAT(refused.err, HasSubstr("own" + weights + ": wrong checksum for its contents"));
  EXPECT_EQ(typed("kconv verify good --source own --repair --force").status, 1);
  EXPECT_EQ(read_file(path("good") + weights), "weights");
}

TEST_F(OwnSource, WhatAStoppedCopyLeftShortOrOutIsNamed) {
  const std::string weights = "/2_Dense/model.safetensors";
  write_file(path("bf/modules.json"), R"([{"path": "2_Dense"}])");
  write_file(path("bf") + weights, "weights");
  write_file(path("bf/chat_template.jinja"), "{{ messages }}");
  succeeds("kconv dequant bf own");
  write_file(path("own") + weights, "wei");
  const Outcome refused = typed("kconv dequant own bad");
  EXPECT_EQ(refused.status, 3);
  EXPECT_THAT(refused.err, HasSubstr("own" + weights + ": has 3 bytes, expected 7"));

  remove_path(path("own") + weights);
  write_file(path("own/chat_template.jinja"), "{{ m }}");
  const auto names_both = testing::AllOf(HasSubstr("own" + weights + ": is missing"),
                                         HasSubstr("own/chat_template.jinja: is not as kconv"));
  EXPECT_THAT(succeeds("kconv dequant own a").err, names_both);
  EXPECT_THAT(succeeds("kconv verify a --source own").out, names_both);
}

TEST_F(OwnSource, LinksToItsShardsAreCheckedToo) {
  std::filesystem::create_directory(path("links"));
  for (const auto& file : std::filesystem::directory_iterator(path("bf"))) {
    std::filesystem::create_symlink(file, path("links") / file.path().filename());
  }
  succeeds("kconv dequant links good");
  patch_tensor(path("bf"), kTensor, "a<a<");
  expect_tensor_named("dequant links bad");
}

TEST_F(OwnSource, AManifestDoesNotVouchForZeros) {
  patch_tensor(path("bf"), kTensor, std::string(128 * kKiB, 0));
  remove_path(path("bf.kconv"));
  succeeds("kconv dequant bf zeroed");
  const auto warns = HasSubstr("as a broken download leaves it");
  EXPECT_THAT(succeeds("kconv quantize zeroed a.gguf").err, warns);
  EXPECT_THAT(ManifestReader(system_files(), path("a.gguf.kconv")).head().checked, Not(IsEmpty()));
  EXPECT_THAT(recorded_zeros(system_files(), path("a.gguf.kconv")), ElementsAre(warns, warns));
}

TEST_F(OwnSource, TheCheckReadsLittleThatTheJobDoesNotAndOnlyOnce) {
  const auto read_for = [&](const std::string& out) {
    return bytes_read(path("bf"), [&](const Checkpoint& from) {
      return plan_quantize(Weights(from), path(out), {});
    });
  };
  const uint64_t checked = read_for("a.gguf");
  EXPECT_LT(read_for("a.gguf"), checked / 20);
  remove_path(path("bf.kconv"));
  const uint64_t unchecked = read_for("b.gguf");
  EXPECT_LT(checked, unchecked + unchecked / 20);
}

}  // namespace
}  // namespace kconv
