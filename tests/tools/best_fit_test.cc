// Targets, recipes, covariances and reports as users meet them, on the bundled model.
#include <cmath>

#include "quant/compensation.h"
#include "runtime/eval/bundled_text.h"
#include "tests/support/commands.h"
#include "tests/support/ggufs.h"

namespace kconv {
namespace {

using Types = std::map<std::string, std::string>;

Types types_of(const Json& plan) {
  Types types;
  for (const Json& tensor : plan["tensors"].items()) {
    types.emplace(tensor["name"].text(), tensor["type"].text());
  }
  return types;
}

class BestFit : public CommandTest<> {
 protected:
  BestFit() {
    copy_of("scribe", "scribe");
    write_file(path("text"), kBundledText);
  }

  void calibrate(const std::string& amount = "-c 32 --chunks 4 --probe-chunks 0") const {
    succeeds("krun imatrix -m scribe -f text --covariance -o stats " + amount);
  }
  Outcome quantize(const std::string& words) const {
    return succeeds(fmt::format("kconv quantize {} {}", source_, words));
  }
  // Planning tries every type on every tensor, which is slow under the sanitizers.
  void use_an_excerpt() {
    quantize("whole.gguf BF16");
    const RawTensors whole = gguf_tensors(path("whole.gguf"));
    RawTensors some;
    for (const char* name : {"token_embd.weight", "output.weight", "blk.1.attn_q_b.weight",
                             "blk.1.ffn_down_exps.weight"}) {
      some.emplace(name, whole.at(name));
    }
    source_ = "excerpt.gguf";
    write_gguf(path(source_), gguf_keys(path("whole.gguf")), some);
  }
  Json plan(const std::string& flags) const {
    return quantize("planned.gguf --dry-run --json " + flags).json();
  }
  double divergence(const std::string& model) const {
    const Outcome outcome =
        succeeds("krun compare --base scribe -c 64 --chunks 8 --json -m " + model);
    return outcome.json()["kl_mean"].number().value_or(NAN);
  }
  void edit_statistics(const std::function<void(RawTensors&)>& edit) const {
    RawTensors tensors = gguf_tensors(path("stats"));
    edit(tensors);
    write_gguf(path("stats"), gguf_keys(path("stats")), tensors);
  }

 private:
  std::string source_ = "scribe";
};

TEST_F(BestFit, ExpertsGetTheirTypeAndTheRestStaysHigh) {
  Types types = types_of(plan("--experts Q2_K"));
  EXPECT_EQ(types.at("blk.1.ffn_down_exps.weight"), "Q2_K");
  for (const char* name : {"blk.1.attn_q_b.weight", "blk.1.ffn_up_shexp.weight",
                           "blk.0.ffn_down.weight", "token_embd.weight"}) {
    EXPECT_EQ(types.at(name), "Q6_K") << name;
  }
  EXPECT_EQ(types.at("blk.1.ffn_gate_inp.weight"), "F32");

  // The source's experts are INT4.
  types = types_of(plan("--experts Q5_K"));
  EXPECT_EQ(types.at("blk.1.ffn_down_exps.weight"), "Q4_0");
  EXPECT_EQ(types.at("output.weight"), "Q8_0");
  types = types_of(plan("--experts Q2_K --type Q4_K_S --tensor-type 2.ffn_down_exps=Q3_K"));
  EXPECT_EQ(types.at("blk.1.ffn_down_exps.weight"), "Q2_K");
  EXPECT_EQ(types.at("blk.2.ffn_down_exps.weight"), "Q3_K");
  EXPECT_EQ(types.at("blk.1.attn_q_b.weight"), "Q4_K");

  quantize("out.gguf --experts Q3_K");
  succeeds("kconv verify out.gguf --source scribe");
}

TEST_F(BestFit, FilesStayWithinATargetAndNearIt) {
  for (const uint64_t target : {2'000'000, 3'123'457, 4'500'000}) {
    const std::string folder = std::to_string(target);
    quantize(fmt::format("{0}/a.gguf --target-size {0} --split-max-size 1M", folder));
    uint64_t size_bytes = 0;
    for (const std::string& name : list_tree(path(folder))) {
      if (name.ends_with(".gguf")) size_bytes += read_file(path(folder + "/" + name)).size();
    }
    EXPECT_LE(size_bytes, target);
    EXPECT_GE(size_bytes, target / 100 * 99);
  }
  const Json report = plan("--target-bpw 3.3");
  EXPECT_THAT(report["file_bits_per_weight"].number().value_or(0),
              AllOf(testing::Le(3.3), testing::Gt(3.267)));
  const Types types = types_of(report);
  for (const auto& [name, type] : types) {
    if (const size_t at = name.find("ffn_up"); at != std::string::npos) {
      EXPECT_EQ(types.at(std::string(name).replace(at, 6, "ffn_gate")), type) << name;
    }
  }
}

TEST_F(BestFit, NamesTheSmallestSizeAndNeverPassesTheSources) {
  const uint64_t least = plan("--target-bpw 3")["forecast"]["smallest_bytes"].count().value_or(0);
  expect_refusal(fmt::format("kconv quantize scribe out.gguf --target-size {}", least - 1), 2,
                 fmt::format("cannot be made smaller than {} bytes", least));
  EXPECT_EQ(plan(fmt::format("--target-size {}", least))["total_bytes"].count(), least);

  EXPECT_EQ(types_of(plan("--target-size 1G")), types_of(plan("--type native")));
  const Types types = types_of(plan("--target-bpw 6 --tensor-type output.weight=Q2_K"));
  EXPECT_EQ(types.at("blk.1.ffn_up_exps.weight"), "Q4_0");
  EXPECT_EQ(types.at("output.weight"), "Q2_K");
}

TEST_F(BestFit, AGateAndUpOfTwoTypesKeepThemWhereTheyFit) {
  const std::vector<float> values = gaussian(size_t{16} * 256);
  write_model(path("a.gguf"), {{"blk.0.ffn_gate.weight", float_tensor(kQ4_0, {16, 256}, values)},
                               {"blk.0.ffn_up.weight", float_tensor(kQ4_K, {16, 256}, values)}});
  succeeds("kconv quantize a.gguf b.gguf --target-size 1M --allow-requantize");
  EXPECT_TRUE(gguf_tensors(path("b.gguf")) == gguf_tensors(path("a.gguf")));
}

TEST_F(BestFit, SaysWhatItWentBy) {
  use_an_excerpt();
  const Outcome blind = quantize("out.gguf --target-bpw 4");
  EXPECT_THAT(blind.out + blind.err, HasSubstr("without calibration"));
  succeeds("krun imatrix -m scribe -f text -c 64 --chunks 2 -o plain");
  EXPECT_EQ(plan("--target-bpw 4 --imatrix plain")["forecast"]["basis"].text(), "importance");
  calibrate("-c 16 --chunks 2 --probe-chunks 1");
  EXPECT_EQ(plan("--target-bpw 4 --imatrix stats")["forecast"]["basis"].text(), "probes");
}

TEST_F(BestFit, ChoosingAndCompensatingEachLowerTheDivergence) {
  calibrate("-c 64 --probe-chunks 2");
  const Json mix = quantize("mix.gguf Q3_K_M --imatrix stats --no-covariance --json").json();
  const std::string fitting = fmt::format(" --imatrix stats --json --target-size {}",
                                          mix["total_bytes"].count().value_or(0));
  quantize("chosen.gguf --no-covariance" + fitting);
  const Json both = quantize("both.gguf" + fitting).json();
  const double found = divergence("both.gguf");
  EXPECT_LT(divergence("chosen.gguf"), 0.9 * divergence("mix.gguf"));
  EXPECT_LT(found, 0.9 * divergence("chosen.gguf"));
  EXPECT_THAT(both["forecast"]["predicted_loss"].number().value_or(0) / found,
              AllOf(testing::Gt(0.5), testing::Lt(2)));
}

TEST_F(BestFit, TheBytesDependOnNeitherThreadsNorMemoryAndCanBeMadeAgain) {
  calibrate();
  const std::string flags = " --imatrix stats --target-bpw 5.5 --tensor-type blk.[02]=Q8_0";
  const Json first = quantize("a/out.gguf --json --threads 5" + flags).json();
  // The minimum counts a sanitizer's memory, which varies from run to run.
  const uint64_t memory_bytes =
      first["minimum_memory_bytes"].count().value_or(0) + (kIsSanitized ? 64 * kMiB : 0);
  quantize(fmt::format("b/out.gguf --threads 1 --max-memory {}{}", memory_bytes, flags));
  const std::string expected = read_file(path("a/out.gguf"));
  EXPECT_TRUE(read_file(path("b/out.gguf")) == expected);

  patch_file(path("a/out.gguf"), expected.size() - 5000, "damage");
  succeeds("kconv verify a/out.gguf --source scribe --imatrix stats --repair");
  EXPECT_TRUE(read_file(path("a/out.gguf")) == expected);
  write_file(path("c/out.gguf"), expected);
  succeeds("kconv verify c/out.gguf --source scribe");
}

TEST_F(BestFit, ASavedRecipeGivesTheSameTensors) {
  use_an_excerpt();
  calibrate();
  quantize("fitted.gguf --imatrix stats --target-bpw 3");
  plan("--imatrix stats --target-bpw 3 --save-recipe recipe");
  quantize("again.gguf --imatrix stats --tensor-type-file recipe");
  EXPECT_TRUE(read_file(path("again.gguf")) == read_file(path("fitted.gguf")));
}

TEST_F(BestFit, OnlyARecipeMayAskForVeryFewBitsWithoutAnImatrix) {
  const Types types = types_of(plan("--target-bpw 2.2 --save-recipe recipe"));
  for (const char* name : {"token_embd.weight", "output.weight"}) {
    EXPECT_THAT(types.at(name), Not(testing::AnyOf("IQ1_S", "IQ2_XXS", "IQ2_XS")));
  }
  EXPECT_THAT(quantize("out.gguf --tensor-type-file recipe").err, HasSubstr("does badly without"));
  succeeds("kconv verify out.gguf --source scribe");
  expect_refusal("kconv quantize scribe b.gguf --target-bpw 3 --tensor-type attn_q_b=IQ1_S", 2,
                 "needs an importance matrix");
}

TEST_F(BestFit, TheMinimumThatARefusalNamesIsEnough) {
  if (kIsSanitized) GTEST_SKIP() << "the minimum counts a sanitizer's memory, which varies";
  calibrate();
  const std::string command =
      "kconv quantize scribe out.gguf --imatrix stats --target-bpw 3 --threads 16 --max-memory ";
  const std::string refusal = typed(command + "8MiB").err;
  ASSERT_THAT(refusal, HasSubstr("at least "));
  succeeds(command + std::to_string(std::stoi(refusal.substr(refusal.rfind(' ')))) + "MiB");
}

TEST_F(BestFit, PartsLeaveTheRecipeAndTheReportToTheLastRun) {
  const std::string words = "out.gguf Q8_0 --split-max-size 3M --report page --save-recipe recipe";
  for (const char* part : {" --part 1/2", " --part 2/2"}) quantize(words + part);
  EXPECT_THAT(list_tree(path("")), Not(testing::Contains(testing::AnyOf("page", "recipe"))));
  quantize(words);
  EXPECT_THAT(list_tree(path("")), AllOf(testing::Contains("page"), testing::Contains("recipe")));
}

TEST_F(BestFit, ASampleOfZerosIsNotTakenForLossless) {
  write_model(path("zeros.gguf"), {{"blk.0.ffn_down.weight",
                                    float_tensor(kF32, {64, 256}, std::vector<float>(16384))}});
  const Json report =
      succeeds("kconv quantize zeros.gguf a.gguf --target-bpw 10 --dry-run --json").json();
  EXPECT_EQ(types_of(report).at("blk.0.ffn_down.weight"), "Q8_0");
}

TEST_F(BestFit, AChangedCovarianceIsAnotherJob) {
  use_an_excerpt();
  calibrate();
  quantize("out.gguf Q4_K --imatrix stats");
  edit_statistics([](RawTensors& tensors) {
    ++tensors.at("output.weight.covariance").bytes[sizeof(float) * triangle_place(3, 40) + 2];
  });
  expect_refusal("kconv quantize excerpt.gguf out.gguf Q4_K --imatrix stats", 2, "--force");
}

TEST_F(BestFit, ACovarianceThatWillNotFactorIsDroppedWithANote) {
  use_an_excerpt();
  calibrate();
  edit_statistics([](RawTensors& tensors) {
    std::string& bytes = tensors.at("output.weight.covariance").bytes;
    bytes.replace(sizeof(float) * triangle_place(3, 40), 4, "\0\0\0\x60", 4);
  });
  const Outcome outcome = quantize("out.gguf Q4_K --imatrix stats");
  EXPECT_THAT(outcome.out + outcome.err, HasSubstr("1 band of covariance would not factor"));
  quantize("plain.gguf Q4_K --imatrix stats --no-covariance");
  const RawTensors found = gguf_tensors(path("out.gguf"));
  const RawTensors plain = gguf_tensors(path("plain.gguf"));
  EXPECT_TRUE(found.at("output.weight") == plain.at("output.weight"));
  EXPECT_FALSE(found.at("blk.1.attn_q_b.weight") == plain.at("blk.1.attn_q_b.weight"));

  edit_statistics([](RawTensors& tensors) {
    tensors["output.weight.covariance"] = float_tensor(kF32, {1, 64}, gaussian(64));
  });
  expect_refusal("kconv quantize scribe new.gguf Q4_K --imatrix stats", 3, "does not fit");
}

TEST_F(BestFit, TheReportShowsNamesAsTextAndLoadsNothing) {
  const std::string name = "blk.0.<script>\"&'\x1b.weight";
  write_model(path("odd.gguf"),
              {{name, noise_tensor({8, 256})}, {"b.weight", noise_tensor({8, 256})}});
  for (const char* flags : {" --dry-run", "", ""}) {
    succeeds(std::string("kconv quantize odd.gguf <b>.gguf --target-bpw 5 --report a.html") +
             flags);
    const std::string page = read_file(path("a.html"));
    EXPECT_THAT(page, AllOf(HasSubstr("&#60;script&#62;&#34;&#38;&#39;"), HasSubstr("<polyline"),
                            HasSubstr("<h1>&#60;b&#62;.gguf</h1>")));
    for (const char* bad : {"<script", "\x1b", "src=", "href=", "url(", "nan", "inf"}) {
      EXPECT_THAT(page, Not(HasSubstr(bad)));
    }
  }
}

TEST_F(BestFit, RefusesWhatItCannotDoAndLosesNothing) {
  write_model(path("dense.gguf"), {{"blk.0.ffn_up.weight", noise_tensor({8, 256})}});
  succeeds("kconv quantize dense.gguf q8.gguf Q8_0");
  write_file(path("edited"), "^output\\.weight$=Q6_K\n");
  for (const auto& [words, cause] : std::map<std::string, std::string>{
           {"scribe a.gguf --target-size 3M --target-bpw 3", "a target already"},
           {"scribe a.gguf --target-size 3M --type Q4_K", "leave out the type"},
           {"scribe a.gguf --target-size 0", "--target-size"},
           {"scribe a.gguf --target-bpw 0", "--target-bpw"},
           {"scribe a.gguf --target-size 3M --consume-source", "--save-recipe"},
           {"scribe a --type int8-g64 --target-size 3M", "is for a GGUF"},
           {"dense.gguf a.gguf --experts Q2_K", "no routed experts"},
           {"scribe a.gguf --report text", "already exists"},
           {"scribe a.gguf --save-recipe text", "already exists"},
           // Planning would refuse these targets.
           {"scribe a.gguf --target-size 1K --report text", "not a saved report"},
           {"scribe a.gguf --target-size 1K --save-recipe text", "not a saved recipe"},
           {"scribe a.gguf --report none/../text", "already exists"},
           {"scribe a.gguf --save-recipe edited", "another recipe"},
           {"scribe a.gguf --report scribe/config.json --force", "part of a model"},
           {"scribe a.gguf --tensor-type-file edited --report edited --force", "own files"},
           {"scribe a.gguf --report x --manifest x", "own files"},
           {"scribe x/a.gguf --save-recipe x", "own files"},
           {"scribe a.gguf --no-covariance", "add --imatrix"},
           {"scribe a.gguf --experts Q2_K --pure", "add --type"},
           {"q8.gguf a.gguf --target-bpw 4", "a target may change"},
           {"scribe a.gguf --report x --save-recipe x", "both"}}) {
    expect_refusal("kconv quantize " + words, 2, cause);
  }
}

}  // namespace
}  // namespace kconv
