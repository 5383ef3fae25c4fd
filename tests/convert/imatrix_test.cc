#include <cmath>

#include "convert/graph/leaves.h"
#include "convert/recipes/calibration.h"
#include "tests/support/files.h"
#include "tests/support/ggufs.h"
#include "tests/support/watched_files.h"

namespace kconv {
namespace {

constexpr size_t kColumns = 256;
constexpr size_t kRows = 8;
constexpr size_t kExperts = 3;
constexpr const char* kStack = "blk.0.ffn_up_exps.weight";
constexpr const char* kDense = "blk.0.attn_q.weight";

// Whole numbers, so that sums and means are exact, and far from even.
std::vector<float> means(uint32_t seed, size_t count = kColumns) {
  std::vector<float> values = gaussian(count, seed, 2);
  for (float& value : values) value = std::ceil(std::exp(value));
  return values;
}

// Runs of sums that have these means.
SumsAndCounts entry_of(const std::vector<std::vector<float>>& vectors, std::vector<float> counts) {
  std::vector<float> sums;
  for (size_t i = 0; i < vectors.size(); ++i) {
    for (const float mean : vectors[i]) sums.push_back(mean * counts[i % counts.size()]);
  }
  return {sums, std::move(counts)};
}

class Calibration : public ScratchTest {
 protected:
  Calibration() {
    write_model(path("model.gguf"),
                {{kStack, float_tensor(kF32, {kExperts, kRows, kColumns}, weights_)},
                 {kDense, noise_tensor({kRows, kColumns})}});
  }

  JobReport convert(const std::string& mix = "Q4_K_M", const JobOptions& job = {.force = true},
                    const std::string& imatrix_name = "imatrix") {
    const Imatrix imatrix = read_imatrix(files_, path(imatrix_name));
    const GgufModel model = read_gguf(files_, path("model.gguf"));
    const Plan plan =
        plan_quantize(model, path("out.gguf"),
                      {.types = {.mix = &mix_named(mix), .is_pure = true}, .imatrix = &imatrix});
    notes_ = plan.notes;
    warnings_ = plan.warnings;
    unreached_ = count_unreached_experts(plan.sections);
    return run_job(files_, plan, job);
  }

  // The stack as its encoder makes it with one importance for each expert.
  std::string encoded(const std::vector<std::vector<float>>& importances) const {
    std::string bytes;
    for (size_t i = 0; i < kExperts; ++i) {
      std::string blocks(kQ4_K.bytes_for(kRows * kColumns), '\0');
      kQ4_K.encode(std::span(weights_).subspan(i * kRows * kColumns, kRows * kColumns),
                   writable_bytes(std::span(blocks)), importances[i]);
      bytes += blocks;
    }
    return bytes;
  }
  std::string written() const { return gguf_tensors(path("out.gguf")).at(kStack).bytes; }

  std::string refusal(const std::string& mix = "Q4_K_M") {
    return failure_of(ErrorKind::kInput, [&] { convert(mix); });
  }

  const std::vector<float> weights_ = gaussian(kExperts * kRows * kColumns);
  const std::vector<std::vector<float>> means_{means(1), means(2), means(3)};
  WatchedFiles files_;
  std::vector<std::string> notes_;
  std::vector<std::string> warnings_;
  uint64_t unreached_ = 0;
};

TEST_F(Calibration, GivesEachExpertItsOwnVectorFromEitherFormat) {
  ASSERT_TRUE(encoded(means_) != encoded({means_[0], means_[0], means_[0]}));
  write_imatrix(path("imatrix"), {{kStack, entry_of(means_, {2, 4, 8})}});
  convert();
  EXPECT_TRUE(written() == encoded(means_));
  write_legacy_imatrix(path("misnamed.gguf"), {{kStack, entry_of(means_, {16})}});
  convert("Q4_K_M", {.force = true}, "misnamed.gguf");
  EXPECT_TRUE(written() == encoded(means_));
  EXPECT_EQ(unreached_, 0);
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("has no entry for blk.0.attn_q.weight")));

  const GgufMetadata keys = gguf_keys(path("out.gguf"));
  EXPECT_EQ(keys.string("quantize.imatrix.file"), "misnamed.gguf");
  EXPECT_EQ(keys.string("quantize.imatrix.dataset"), "wiki.txt");
  EXPECT_EQ(keys.count("quantize.imatrix.entries_count"), 1);
  EXPECT_EQ(keys.count("quantize.imatrix.chunks_count"), 3);
}

TEST_F(Calibration, WeighsAHeadWithNoEntryByTheFinalNorm) {
  // Half the gains are -2 and half 0, so the squares over the largest are 1 and 0, with mean 0.5.
  std::vector<float> gains(kColumns);
  std::vector<float> estimate(kColumns, 0.5F);
  for (size_t i = 0; i < kColumns; i += 2) {
    gains[i] = -2;
    estimate[i] = 1.5F;
  }
  const RawTensor matrix = float_tensor(kF32, {kExperts * kRows, kColumns}, weights_);
  RawTensors tensors{{"token_embd.weight", matrix},
                     {"output_norm.weight", float_tensor(kF32, {kColumns}, gains)}};
  const auto made = [&](const std::string& name, QuantizeOptions options = {}) {
    options.types = {.mix = &mix_named("Q4_K_M"), .is_pure = true};
    write_model(path("model.gguf"), tensors);
    requantize(path("model.gguf"), path("out.gguf"), options, {.force = true});
    return gguf_tensors(path("out.gguf")).at(name).bytes;
  };
  const std::string weighed = encoded({estimate, estimate, estimate});
  const std::string flat = encoded({{}, {}, {}});
  ASSERT_TRUE(weighed != flat);
  EXPECT_TRUE(made("token_embd.weight") == weighed);
  EXPECT_TRUE(made("token_embd.weight", {.has_flat_head = true}) == flat);

  tensors["output.weight"] = matrix;
  EXPECT_TRUE(made("token_embd.weight") == flat);
  EXPECT_TRUE(made("output.weight") == weighed);
  write_imatrix(path("imatrix"), {{"output.weight", entry_of({means_[0]}, {2})}});
  const Imatrix imatrix = read_imatrix(files_, path("imatrix"));
  EXPECT_TRUE(made("output.weight", {.imatrix = &imatrix}) ==
              encoded({means_[0], means_[0], means_[0]}));
}

TEST_F(Calibration, GivesAnExpertWithNoTokensThePooledStatistics) {
  const auto pooled = [&](float first_share) {
    std::vector<float> values;
    for (size_t i = 0; i < kColumns; ++i) {
      values.push_back(first_share * means_[0][i] + (1 - first_share) * means_[2][i]);
    }
    return values;
  };
  write_imatrix(path("imatrix"), {{kStack, entry_of(means_, {4, 0, 4})}});
  convert();
  EXPECT_TRUE(written() == encoded({means_[0], pooled(0.5), means_[2]}));
  EXPECT_EQ(unreached_, 1);
  EXPECT_THAT(notes_, testing::Contains(HasSubstr("never reached 1 expert,")));

  const std::vector<float> ones(kColumns, 1);
  write_legacy_imatrix(path("imatrix"), {{kStack, entry_of({means_[0], ones, means_[2]}, {8})}});
  convert();
  EXPECT_TRUE(written() == encoded({means_[0], pooled(0.5), means_[2]}));
  EXPECT_EQ(unreached_, 1);

  write_imatrix(path("imatrix"), {{kStack, entry_of(means_, {1, 0, 3})}});
  const Imatrix imatrix = read_imatrix(files_, path("imatrix"));
  const GgufModel model = read_gguf(files_, path("model.gguf"));
  const GgufTensor& stack = model.tensors.back();
  std::vector<float> read(kColumns);
  Importance(kStack, imatrix.entries.at(kStack), *stored_tensor("", kF32, stack.shape, stack.data))
      .read({kRows, 1, 0, kColumns}, MappedSource(), read);
  EXPECT_EQ(read, pooled(0.25));

  write_imatrix(path("imatrix"), {{kStack, entry_of(means_, {0, 0, 0})}});
  convert();
  EXPECT_TRUE(written() == encoded({ones, ones, ones}));
  EXPECT_THAT(warnings_, testing::Contains(HasSubstr("reached nothing in blk.0.ffn_up_exps")));
}

TEST_F(Calibration, RefusesWhatItCannotUseBeforeWriting) {
  const auto with_value = [&](float value) {
    SumsAndCounts entry = entry_of(means_, {1, 1, 1});
    entry.sums[kColumns + 5] = value;
    return entry;
  };
  for (const auto& [entry, message] : std::vector<std::pair<SumsAndCounts, std::string>>{
           {entry_of({means_[0]}, {1}), "has 256 values and 1 counts, but the tensor needs 768"},
           {{with_value(1).sums, {1, 1}}, "has 768 values and 2 counts"},
           {{with_value(1).sums, {1, 1, 1, 1, 1}}, "which do not fit"},
           {{with_value(1).sums, {1, -1, 1}}, "has a count of -1"},
           {with_value(NAN), "holds nan at row 1, column 5"},
           {with_value(INFINITY), "holds inf at row 1, column 5"},
           {with_value(-2), "holds -2 at row 1, column 5"}}) {
    write_imatrix(path("imatrix"), {{kStack, entry}});
    EXPECT_THAT(refusal(), AllOf(HasSubstr("imatrix: entry \"blk.0.ffn_up"), HasSubstr(message)));
  }
  write_imatrix(path("imatrix"), {{"blk.9.other.weight", with_value(1)}});
  EXPECT_THAT(refusal(), HasSubstr("has no entry for any tensor"));
  write_imatrix(path("imatrix"), {{kStack, with_value(1)}});
  for (const char* mix : {"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_S", "IQ2_M", "IQ3_XXS", "Q2_K_S"}) {
    EXPECT_THAT(refusal(mix), HasSubstr("has no entry for blk.0.attn_q.weight, and types")) << mix;
    EXPECT_THAT(failure_of(ErrorKind::kUsage,
                           [&] {
                             requantize(path("model.gguf"), path("out.gguf"),
                                        {.types = {.mix = &mix_named(mix), .is_pure = true}});
                           }),
                HasSubstr("needs an importance matrix"));
  }
  EXPECT_THAT(list_tree(path()), ElementsAre("imatrix", "model.gguf"));
  convert("Q2_K");
}

TEST_F(Calibration, RefusesAFileThatIsCutShortOrOfAnotherKind) {
  for (const auto write : {write_imatrix, write_legacy_imatrix}) {
    write(path("whole"), {{"a", {{1, 2, 3, 4, 5, 6, 7, 8}, {1}}}});
    const std::string whole = read_file(path("whole"));
    // The older format may end with its entries, or with its count of chunks.
    const size_t entries_end = write == write_imatrix ? SIZE_MAX - 4 : 4 + 4 + 1 + 4 + 4 + 32;
    for (size_t size = 0; size < whole.size(); ++size) {
      write_file(path("cut"), whole.substr(0, size));
      if (size == entries_end || size == entries_end + 4) {
        EXPECT_EQ(read_imatrix(files_, path("cut")).entries.size(), 1);
      } else {
        EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { read_imatrix(files_, path("cut")); }),
                    HasSubstr("is truncated"));
      }
    }
  }
  write_file(path("text"), "Once upon a time there was a calibration text.");
  write_imatrix(path("empty"), {});
  for (const auto& [name, message] :
       std::map<std::string, std::string>{{"text", "not an importance matrix"},
                                          {"model.gguf", "not an importance matrix"},
                                          {"empty", "has no entries"},
                                          {"absent", "is missing"},
                                          {"", "is not a file"}}) {
    EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { read_imatrix(files_, path(name)); }),
                HasSubstr(message));
  }
}

TEST_F(Calibration, NeverResumesWithAnotherImatrixButDoesWithACopy) {
  const ImatrixEntries first{{kStack, entry_of(means_, {2, 4, 8})}};
  write_imatrix(path("imatrix"), first);
  files_.before = [](std::string_view operation, const std::string& where) {
    if (operation == "rename" && where.ends_with("out.gguf")) fail_resource("dead");
  };
  failure_of(ErrorKind::kResource, [&] { convert("Q4_K_M", {}); });
  files_.before = nullptr;
  for (const char* state : {"holds an unfinished job", "was made"}) {
    write_imatrix(path("imatrix"),
                  {{kStack, entry_of({means_[0], means_[1], means(4)}, {2, 4, 8})}});
    EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { convert("Q4_K_M", {}); }),
                AllOf(HasSubstr(state), HasSubstr("its imatrix is new or different")));
    write_imatrix(path("elsewhere/imatrix"), first);
    const JobReport report = convert("Q4_K_M", {}, "elsewhere/imatrix");
    EXPECT_EQ(report.resumed_bytes, report.total_bytes);
    EXPECT_TRUE(written() == encoded(means_));
    files_.copy_attributes({.modified_ns = 1, .permissions = 0600}, path("elsewhere/imatrix"));
    convert("Q4_K_M", {}, "elsewhere/imatrix");
  }
}

TEST_F(Calibration, IsAnInput) {
  write_imatrix(path("out.gguf"), {{kStack, entry_of(means_, {2, 4, 8})}});
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { convert("Q4_0", {.force = true}, "out.gguf"); }),
              HasSubstr("is the same file as the input"));
  move_path(path("out.gguf"), path("imatrix"));
  files_.copy_attributes({.modified_ns = 1, .permissions = 0600}, path("imatrix"));
  files_.before = [&](std::string_view operation, const std::string&) {
    if (operation == "reserve") patch_file(path("imatrix"), 1000, "1");
  };
  EXPECT_THAT(refusal(), HasSubstr("imatrix: changed while it was being read"));
}

TEST_F(Calibration, LeavesALosslessRepackAsItIs) {
  const std::string name = "blk.1.ffn_up_exps.weight";
  write_imatrix(path("imatrix"), {{name, {means(1, 12 * kColumns), {1}}}});
  const Imatrix imatrix = read_imatrix(files_, path("imatrix"));
  quantize(data_path("kimi-k2"), path("native.gguf"));
  quantize(data_path("kimi-k2"), path("out.gguf"),
           {.types = {.mix = &mix_named("Q4_0")}, .imatrix = &imatrix});
  EXPECT_TRUE(gguf_tensors(path("out.gguf")).at(name) ==
              gguf_tensors(path("native.gguf")).at(name));
}

TEST_F(Calibration, FollowsALayerThatPruningRenumbers) {
  const std::string second = "blk.1.ffn_up_exps.weight";
  const RawTensor stack = float_tensor(kF32, {kExperts, kRows, kColumns}, weights_);
  write_model(path("model.gguf"), {{kStack, stack}, {second, stack}}, 2);
  write_imatrix(path("imatrix"), {{kStack, entry_of({means(7), means(8), means(9)}, {1})},
                                  {second, entry_of(means_, {1})}});
  const Imatrix imatrix = read_imatrix(files_, path("imatrix"));
  requantize(path("model.gguf"), path("out.gguf"),
             {.types = {.mix = &mix_named("Q4_K_M")}, .imatrix = &imatrix, .pruned_layers = {0}});
  EXPECT_TRUE(written() == encoded(means_));
}

TEST_F(Calibration, SelectsEntriesByPartsOfTheirNames) {
  write_imatrix(path("imatrix"), {{kStack, {{1}, {1}}}, {kDense, {{1}, {1}}}});
  const auto selected = [&](const std::string& part, bool excludes) {
    Imatrix imatrix = read_imatrix(files_, path("imatrix"));
    select_entries(imatrix, {&part, 1}, excludes);
    EXPECT_EQ(imatrix.entries.size(), 1);
    return imatrix.entries.begin()->first;
  };
  EXPECT_EQ(selected("attn", false), kDense);
  EXPECT_EQ(selected("attn", true), kStack);
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { selected("atn", true); }), HasSubstr("no entry"));
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { selected("blk", true); }),
              HasSubstr("leaves no"));
}

}  // namespace
}  // namespace kconv
