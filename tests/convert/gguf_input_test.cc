// Requantizing, splitting, merging and editing GGUFs, and the errors that are measured.
#include <cmath>

#include "convert/first_split.h"
#include "convert/stages/split.h"
#include "formats/model_location.h"
#include "tests/support/files.h"
#include "tests/support/ggufs.h"
#include "tests/support/stores.h"
#include "tests/support/targets.h"
#include "tests/support/watched_files.h"
#include "verify/verify.h"

namespace kconv {
namespace {

QuantizeOptions pure(const std::string& mix) {
  return {.types = {.mix = &mix_named(mix), .is_pure = true}, .allows_requantizing = true};
}

std::vector<float> decoded(const RawTensor& tensor) {
  std::vector<float> values(element_count(tensor.shape));
  type_named(tensor.dtype).decode(bytes_of(tensor.bytes), values);
  return values;
}

// By its definition, in double precision.
double relative_rms(std::span<const float> weights, std::span<const float> others,
                    std::span<const float> importance = {}) {
  double error = 0;
  double energy = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    const double share = importance.empty() ? 1 : importance[i % importance.size()];
    error += share * std::pow(double{weights[i]} - others[i], 2);
    energy += share * std::pow(double{weights[i]}, 2);
  }
  return std::sqrt(error / energy);
}

TEST(Distortion, IsTheSameOnEveryTargetAtAnyScale) {
  for (const auto& [codec, scale, emphasis] :
       std::vector<std::tuple<const Codec*, float, float>>{{&kQ4_0, 1, 1},
                                                           {&kQ4_0, 1, 1e-36F},
                                                           {&kQ4_0, 1e4F, 1e36F},
                                                           {&kBF16, 1e30F, 1},
                                                           {&kBF16, 1e-30F, 1}}) {
    const std::vector<float> weights = gaussian(size_t{96} * 101, 1, scale);
    std::vector<float> importance = gaussian(96, 2, emphasis);
    for (float& value : importance) value = std::abs(value);
    const RawTensor blocks = float_tensor(*codec, {101, 96}, weights);
    const Distortion sums =
        measure_distortion({weights, importance}, *codec, bytes_of(blocks.bytes));
    EXPECT_NEAR(sums.relative_rms() / relative_rms(weights, decoded(blocks)), 1, 1e-5);
    EXPECT_NEAR(sums.weighted_relative_rms() / relative_rms(weights, decoded(blocks), importance),
                1, 1e-5);
    const Codec& type = *codec;
    on_every_target([&] {
      EXPECT_EQ(measure_distortion({weights, importance}, type, bytes_of(blocks.bytes)), sums);
    });
  }
}

class GgufInput : public StoreTest {
 protected:
  const std::string in_ = path("in.gguf");
  const std::string out_ = path("out.gguf");
};

TEST_F(GgufInput, GivesTheTensorsThatItsCheckpointDoes) {
  const QuantizeOptions options{.types = {.mix = &mix_named("Q4_K_M")},
                                .allows_requantizing = true};
  for (const std::string& source : {data_path("kimi-k2"), k31()}) {
    quantize(source, path("direct.gguf"), options, {.force = true});
    quantize(source, in_, {.splits = {.most_tensors = 9}}, {.force = true});
    requantize(locate_model(system_files(), in_).path, out_, options, {.force = true});
    EXPECT_TRUE(read_file(out_) == read_file(path("direct.gguf"))) << source;
  }
  for (const auto& [name, tensor] : gguf_tensors(out_)) {
    EXPECT_TRUE(name.find("indexer") == std::string::npos || type_named(tensor.dtype).is_float());
  }
}

TEST_F(GgufInput, IsRequantizedOnlyIfThatIsAllowed) {
  // A row longer than a chunk is cut, and must be cut between blocks.
  const Shape shape{2, uint64_t{256} * 301};
  const RawTensor blocks = float_tensor(kQ6_K, shape, gaussian(element_count(shape)));
  write_model(in_, {{"a.weight", blocks}});
  QuantizeOptions options = pure("Q8_0");
  options.allows_requantizing = false;
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { requantize(in_, out_, options); }),
              AllOf(HasSubstr("\"a.weight\" is Q6_K already"), HasSubstr("--allow-requantize")));
  requantize(in_, out_, pure("Q8_0"));
  EXPECT_TRUE(gguf_tensors(out_).at("a.weight") == float_tensor(kQ8_0, shape, decoded(blocks)));
  options.types.mix = &mix_named("Q6_K");
  requantize(in_, out_, options, {.force = true});
  EXPECT_TRUE(gguf_tensors(out_).at("a.weight") == blocks);
}

TEST_F(GgufInput, CopiesEveryType) {
  RawTensors tensors{{"empty", {"F32", {0, 4}, ""}}};
  for (const Codec& codec : kCodecs) {
    const Shape shape{300, 256};
    std::string bytes(codec.bytes_for(element_count(shape)), '\0');
    for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(i % 7);
    tensors[fmt::format("{}.weight", codec.name)] = {std::string(codec.name), shape, bytes};
  }
  write_model(in_, tensors);
  requantize(in_, out_, {.types = {.mix = &mix_named("COPY")}});
  EXPECT_TRUE(gguf_tensors(out_) == tensors);
}

TEST_F(GgufInput, RefusesAScaleThatIsNotFinite) {
  for (const auto& [codec, scale] : std::vector<std::pair<const Codec*, std::string>>{
           {&kQ4_K, std::string("\0\x7C", 2)}, {&kQ8_0, "\xFF\x7F"}, {&kMXFP4, "\xFF"}}) {
    RawTensor blocks{std::string(codec->name), {4, 512}, std::string(codec->bytes_for(2048), '\0')};
    blocks.bytes.replace(codec->bytes_for(2 * 512 + 256), scale.size(), scale);
    write_model(in_, {{"a.weight", blocks}});
    for (const char* mix : {"COPY", "Q5_0"}) {
      EXPECT_THAT(
          failure_of(ErrorKind::kInput, [&] { requantize(in_, out_, pure(mix), {.force = true}); }),
          HasSubstr("\"a.weight\" holds NaN or infinity at row 2, column 256"));
    }
    EXPECT_FALSE(exists(out_));
    const GgufModel model = read_gguf(system_files(), in_);
    run_job(system_files(), plan_merge(model, path("merged.gguf")), {.force = true});
    EXPECT_TRUE(read_file(path("merged.gguf")) == read_file(in_));
  }
}

TEST_F(GgufInput, RefusesASpineAndAnImatrix) {
  extract(k3_, path("store"));
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { requantize(path("store/spine.gguf"), out_); }),
              HasSubstr("is a spine"));
  write_imatrix(in_, {{"a", {{1}, {1}}}});
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { requantize(in_, out_); }),
              HasSubstr("is an importance matrix"));
}

TEST_F(GgufInput, NamesThePlaceInTheSourceOfAValueThatIsTooLarge) {
  // Row 135 is of the first head's values, and row 165 of the second's keys, which are transposed.
  const std::string name = "model.layers.1.self_attn.kv_b_proj.weight";
  for (const size_t row : {135, 165}) {
    const std::string source = copy_of("kimi-k2");
    edit_tensors(source, [&](RawTensors& tensors) {
      tensors.at(name).bytes.replace(2 * (row * 128 + 70), 2,
                                     float_tensor(kBF16, {}, std::array{0x1p40F}).bytes);
    });
    EXPECT_THAT(
        failure_of(ErrorKind::kInput,
                   [&] { quantize(source, out_, pure("Q8_0"), {.force = true}); }),
        AllOf(HasSubstr(name), HasSubstr(fmt::format("for Q8_0, at row {}, column 70", row))));
    remove_path(source);
  }
}

TEST_F(GgufInput, WarnsOfATernaryTypeUnlessTheWeightsAreTernary) {
  std::vector<float> ternary = gaussian(size_t{16} * 512);
  for (float& weight : ternary) weight = std::abs(weight) < 0.01 ? 0 : std::copysign(0.37F, weight);
  const auto warnings = [&](const RawTensor& second, const char* mix) {
    write_model(in_, {{"a.weight", float_tensor(kBF16, {16, 512}, ternary)}, {"b.weight", second}});
    return plan_quantize(read_gguf(system_files(), in_), out_, pure(mix)).warnings;
  };
  EXPECT_THAT(warnings(float_tensor(kQ8_0, {16, 512}, ternary), "TQ1_0"), IsEmpty());
  EXPECT_THAT(warnings(noise_tensor({16, 512}), "Q2_K"), IsEmpty());
  for (const char* mix : {"TQ1_0", "TQ2_0"}) {
    EXPECT_THAT(warnings(noise_tensor({16, 512}), mix),
                ElementsAre(AllOf(HasSubstr("1 of its 2 tensors"), HasSubstr("b.weight"))));
  }
}

TEST_F(GgufInput, ReportsTheSameErrorsWithAnyThreadsAndAfterAResume) {
  const RawTensor large = noise_tensor({4100, 4096});
  write_model(in_, {{"a.weight", large}, {"b_norm.weight", noise_tensor({9})}});
  const auto errors = [&](const JobOptions& job, FileSystem& files) {
    const JobReport report = requantize(in_, out_, pure("Q8_0"), job, files);
    EXPECT_EQ(report.sections.at(2).distortion, Distortion{});
    return std::pair(report.sections.at(1).distortion, report.resumed_bytes);
  };
  const Distortion first = errors({.threads = 1}, system_files()).first;
  EXPECT_NEAR(first.relative_rms(),
              relative_rms(decoded(large), decoded(gguf_tensors(out_).at("a.weight"))), 1e-8);
  EXPECT_EQ(errors({}, system_files()).first, first);

  WatchedFiles files;
  files.before = [spared = 2](std::string_view operation, const std::string&) mutable {
    if (operation == "stream" && spared-- == 0) fail_resource("dead");
  };
  failure_of(ErrorKind::kResource, [&] { errors({.force = true}, files); });
  const auto [resumed, resumed_bytes] = errors({.threads = 5}, system_files());
  EXPECT_GT(resumed_bytes, kMiB);
  EXPECT_EQ(resumed, first);
}

class FirstSplit : public ScratchTest {
 protected:
  FirstSplit() {
    options_.edits.set("tokenizer.chat_template=str:{{ fixed }}");
    options_.edits.set("new=int:-3");
    options_.edits.remove("general.name");
  }

  void convert(const std::string& out, const KeyEdits& edits = {}) const {
    quantize(data_path("kimi-k2"), path(out),
             {.splits = {.most_bytes = 4'000'000, .starts_empty = true}, .edits = edits});
  }
  Verdict verify() const {
    return verify_artifact(system_files(), path("a/m.gguf"), {.checksums = true});
  }

  const std::string first_ = path("a/m-00001-of-00003.gguf");
  EditOptions options_;
  WatchedFiles files_;
};

TEST_F(FirstSplit, IsReplacedAloneAndAsIfItHadBeenWrittenSo) {
  convert("a/m.gguf");
  convert("b/m.gguf", options_.edits);
  files_.before = [](std::string_view operation, const std::string& where) {
    for (const char* other : {"00002-of", "00003-of"}) {
      EXPECT_THAT(where, Not(HasSubstr(other))) << operation;
    }
  };
  edit_first_split(files_, path("a/m-00003-of-00003.gguf"), options_);
  EXPECT_EQ(gguf_keys(first_).string("tokenizer.chat_template"), "{{ fixed }}");
  EXPECT_FALSE(gguf_keys(first_).has("general.name"));
  EXPECT_TRUE(read_file(first_) == read_file(path("b/m-00001-of-00003.gguf")));
  EXPECT_THAT(verify().problems, IsEmpty());
  EXPECT_EQ(list_tree(path("a")), list_tree(path("b")));

  const auto before = hash_tree(path("a"));
  convert("a/m.gguf", options_.edits);
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { convert("a/m.gguf"); }),
              HasSubstr("other options"));
  EXPECT_EQ(hash_tree(path("a")), before);
}

TEST_F(FirstSplit, IsWholeAfterDeathAtEveryStep) {
  convert("b/m.gguf", options_.edits);
  const std::string edited = read_file(path("b/m-00001-of-00003.gguf"));
  size_t step = 0;
  for (;; ++step) {
    SCOPED_TRACE(step);
    remove_path(path("a"));
    convert("a/m.gguf");
    const std::string original = read_file(first_);
    size_t count = 0;
    files_.before = [&](std::string_view, const std::string&) {
      if (count++ >= step) fail_resource("dead");
    };
    try {
      edit_first_split(files_, first_, options_);
    } catch (const Error& error) {
      EXPECT_STREQ(error.what(), "dead");
    }
    if (count <= step) break;
    if (read_file(first_) == original) edit_first_split(system_files(), first_, options_);
    EXPECT_TRUE(read_file(first_) == edited);
    EXPECT_THAT(verify().problems, IsEmpty());
  }
  EXPECT_GT(step, 8);
}

TEST_F(FirstSplit, KeepsItsPermissionsAndLeavesNothingOnAFullDisk) {
  convert("a/m.gguf");
  system_files().copy_attributes({.permissions = 0600}, first_);
  const auto before = list_tree(path("a"));
  files_.before = [](std::string_view operation, const std::string& where) {
    if (operation == "write" && where.ends_with(".kconv")) fail_resource("full");
  };
  EXPECT_EQ(failure_of(ErrorKind::kResource, [&] { edit_first_split(files_, first_, options_); }),
            "full");
  EXPECT_EQ(list_tree(path("a")), before);
  edit_first_split(system_files(), first_, options_);
  EXPECT_EQ(system_files().status(first_).value_or(FileStatus{}).permissions, 0600);
}

TEST_F(FirstSplit, IsLeftIfItIsDamagedOrHoldsTensors) {
  convert("a/m.gguf");
  replace_in_file(first_, "general.type", "general.typo");
  quantize(data_path("kimi-k2"), path("a/whole.gguf"));
  const auto before = hash_tree(path());
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { edit_first_split(files_, first_, options_); }),
              HasSubstr("is not what"));
  EXPECT_THAT(failure_of(ErrorKind::kInput,
                         [&] { edit_first_split(files_, path("a/whole.gguf"), options_); }),
              HasSubstr("holds tensors"));
  EXPECT_EQ(hash_tree(path()), before);
}

}  // namespace
}  // namespace kconv
