// Passes that take a layer at a time, and fast arithmetic, against plain runs in F32.
#include <numeric>

#include "formats/imatrix.h"
#include "quant/compensation.h"
#include "runtime/cpu/cpu_backend.h"
#include "runtime/eval/bundled_text.h"
#include "runtime/eval/calibration.h"
#include "runtime/sequence.h"
#include "tests/support/ggufs.h"
#include "tests/support/stores.h"

namespace kconv {
namespace {

struct Subject {
  Subject(const std::string& path, size_t length, size_t count,
          const BackendOptions& options = {.is_streamed = true})
      : loaded(system_files(), path),
        backend(make_cpu_backend(options)),
        chunks(cut_into_chunks(Tokenizer(loaded.vocabulary(), path), kBundledText, length, count)) {
  }

  // A row for each token of the chunk, fed `step` at a time.
  std::vector<float> logits(size_t chunk, size_t step = SIZE_MAX / 2) const {
    Sequence sequence(loaded, *backend, chunks.length);
    std::vector<float> all;
    for_each_slice(
        chunks.length,
        [&](size_t first, size_t count) {
          std::ranges::copy(
              sequence.feed(chunks.some(chunk).subspan(first, count), Sequence::Logits::kAll),
              std::back_inserter(all));
        },
        step);
    return all;
  }

  std::vector<double> log_probabilities(std::span<const float> all, size_t position) const {
    const size_t width = all.size() / chunks.length;
    std::vector<double> row(&all[position * width], &all[position * width] + width);
    double total = 0;
    for (const double logit : row) total += std::exp(logit);
    for (double& logit : row) logit -= std::log(total);
    return row;
  }

  std::unique_ptr<Predictions> predictions() const {
    return predict_with(loaded, *backend, chunks);
  }

  LoadedModel loaded;
  std::unique_ptr<Backend> backend;
  Chunks chunks;
};

// Too little for anything, so that each chunk is a batch.
const EvaluationOptions kCramped{.memory = {.bytes = 1}};

class Evaluation : public StoreTest {
 protected:
  std::string scribe(std::string_view type) const {
    const std::string out = path(std::string(type) + ".gguf");
    quantize(data_path("scribe"), out, {.types = {.mix = &mix_named(type)}});
    return out;
  }
};

TEST_F(Evaluation, PerplexityIsThatOfEachChunksSecondHalf) {
  extract(k31(), path("store"));
  for (const std::string& model : {data_path("scribe"), k3_, path("store")}) {
    const Subject subject(model, 24, 3);
    double loss = 0;
    for (size_t chunk = 0; chunk < 3; ++chunk) {
      const std::vector<float> logits = subject.logits(chunk);
      for (size_t position = 12; position < 23; ++position) {
        loss -=
            subject.log_probabilities(logits, position)[subject.chunks.some(chunk)[position + 1]];
      }
    }
    const Perplexity together = measure_perplexity(*subject.predictions(), subject.chunks, {});
    const Perplexity apart = measure_perplexity(*subject.predictions(), subject.chunks, kCramped);
    EXPECT_NEAR(together.loss.value(), loss / 33, 1e-5) << model;
    EXPECT_EQ(together.loss.value(), apart.loss.value()) << model;
    EXPECT_EQ(together.batches, 1);
    EXPECT_EQ(apart.batches, 3);
  }
}

TEST_F(Evaluation, DivergenceFollowsItsDefinition) {
  const Subject model(scribe("Q3_K_S"), 16, 1);
  const Subject base(data_path("scribe"), 16, 1);
  const std::vector<float> model_logits = model.logits(0);
  const std::vector<float> base_logits = base.logits(0);
  std::vector<double> expected;
  for (size_t position = 8; position < 15; ++position) {
    const std::vector<double> p = base.log_probabilities(base_logits, position);
    const std::vector<double> q = model.log_probabilities(model_logits, position);
    double& sum = expected.emplace_back();
    for (size_t i = 0; i < p.size(); ++i) sum += p[i] > -16 ? std::exp(p[i]) * (p[i] - q[i]) : 0;
  }
  std::ranges::sort(expected);
  const Comparison found =
      compare_models(*model.predictions(), *base.predictions(), base.chunks, {});
  EXPECT_NEAR(found.divergence.value(), std::accumulate(expected.begin(), expected.end(), 0.0) / 7,
              1e-5);
  EXPECT_NEAR(found.divergence_percentile(0.99), 0.06 * expected[5] + 0.94 * expected[6], 1e-5);
}

TEST_F(Evaluation, AnImatrixDoesNotDependOnBatchesThreadsOrPacking) {
  const auto made = [&](const std::string& model, size_t threads,
                        const EvaluationOptions& options) {
    const Subject subject(model, 16, 3, {.threads = threads, .is_streamed = true});
    calibrate(Engine(subject.loaded, *subject.backend), subject.chunks, options, system_files(),
              {path("imatrix"), "text", true, true, 1, threads});
    return sha256(bytes_of(read_file(path("imatrix"))));
  };
  for (const std::string& model : {data_path("scribe"), k3_}) {
    const std::string expected = made(model, 0, {});
    EXPECT_EQ(made(model, 1, kCramped), expected);
    quantize(model, path("native.gguf"), {}, {.force = true});
    EXPECT_EQ(made(path("native.gguf"), 0, {}), expected);
  }
}

TEST_F(Evaluation, ACovariancesDiagonalIsTheImportanceOfAllThatShareItsInput) {
  const Subject subject(data_path("scribe"), 40, 3);
  calibrate(Engine(subject.loaded, *subject.backend), subject.chunks, {}, system_files(),
            {.path = path("imatrix"), .has_covariances = true});
  const Imatrix imatrix = read_imatrix(system_files(), path("imatrix"));
  const RawTensors tensors = gguf_tensors(path("imatrix"));
  const auto covariance_of = [&](const std::string& role) {
    return imatrix.entries.at("blk.1." + role + ".weight").covariance;
  };
  EXPECT_EQ(covariance_of("ffn_gate_exps"), covariance_of("ffn_up_shexp"));
  EXPECT_EQ(covariance_of("ffn_down_exps")->tokens.size(), 10);
  for (const char* role : {"ffn_up_shexp", "ffn_down_exps", "attn_v_b"}) {
    const std::vector<float> squares =
        tensors.at(fmt::format("blk.1.{}.weight.in_sum2", role)).as<float>();
    const std::vector<float> sums =
        tensors.at(covariance_of(role)->name + ".covariance").as<float>();
    std::vector<float> diagonal;
    for (size_t i = 0; i < squares.size(); ++i) {
      diagonal.push_back(
          sums.at(i / 256 * triangle_floats(256) + triangle_place(i % 256, i % 256)));
    }
    EXPECT_LT(relative_error(squares, diagonal), 1e-5) << role;
  }
}

// Small noise of variance 1 in every logit gives a divergence of (1 - the sum of p squared) / 2.
TEST_F(Evaluation, TheHeadsSensitivityFollowsFromItsProbabilities) {
  const Subject subject(data_path("scribe"), 128, 4);
  calibrate(Engine(subject.loaded, *subject.backend), subject.chunks, {}, system_files(),
            {.path = path("imatrix"), .has_head = true, .probed_chunks = 4});
  Mean expected;
  for (size_t chunk = 0; chunk < 4; ++chunk) {
    const std::vector<float> logits = subject.logits(chunk);
    for (size_t position = 64; position < 127; ++position) {
      double squares = 0;
      for (const double log : subject.log_probabilities(logits, position)) {
        squares += std::exp(2 * log);
      }
      expected.add((1 - squares) / 2);
    }
  }
  EXPECT_NEAR(read_imatrix(system_files(), path("imatrix")).sensitivities.at("output.weight") /
                  expected.value(),
              1, 0.2);
}

TEST_F(Evaluation, ABatchMultipliesEachExpertOnce) {
  const Subject subject(scribe("F32"), 64, 4);
  const Engine engine(subject.loaded, *subject.backend);
  std::map<std::pair<std::string, size_t>, int> uses;
  subject.backend->observe([&](const WeightInputs& in) {
    if (in.is_expert) ++uses[{std::string(in.name), in.matrix}];
  });
  TokenProgress progress({}, "", 1);
  pass_chunks(engine, subject.chunks, 0, 4, {}, progress);
  EXPECT_THAT(uses,
              AllOf(testing::SizeIs(2 * 3 * 10), testing::Each(testing::Pair(testing::_, 1))));
}

TEST_F(Evaluation, ALongTextIsCutAsIfEncodedWhole) {
  const LoadedModel loaded(system_files(), data_path("scribe"));
  const Tokenizer tokenizer(loaded.vocabulary(), "scribe");
  for (const std::string_view unit : {std::string_view(kBundledText), std::string_view("1234567"),
                                      std::string_view("天地，玄黄。\n")}) {
    std::string text;
    while (text.size() < 140 * kKiB) text += unit;
    text += '.';
    ChunkCutter cutter(tokenizer, 1, SIZE_MAX);
    cutter.add(text);
    EXPECT_GT(cutter.token_bytes(), 64 * kKiB) << "it held the text back";
    EXPECT_TRUE(cutter.finish().tokens == tokenizer.encode_plain(text));
  }
}

TEST_F(Evaluation, CanBeStoppedBetweenExperts) {
  const Subject subject(data_path("scribe"), 32, 2);
  std::atomic<bool> stop = false;
  size_t expert_inputs = 0;
  subject.backend->observe([&](const WeightInputs& in) {
    expert_inputs += in.is_expert ? 1 : 0;
    stop = in.is_expert;
  });
  const Supervision supervision{.stop = &stop};
  TokenProgress progress(supervision, "", 64);
  failure_of(ErrorKind::kInterrupted, [&] {
    pass_chunks(Engine(subject.loaded, *subject.backend), subject.chunks, 0, 2, {}, progress);
  });
  EXPECT_EQ(expert_inputs, 3);
}

class StoppedCalibration : public Evaluation {
 protected:
  static bool resumes(const std::optional<Calibration>& finished) {
    EXPECT_TRUE(finished.has_value());
    return finished.has_value() && finished->is_resumed;
  }

  // Stops at that report of progress, and then gives nothing.
  std::optional<Calibration> run_until(const Subject& subject, size_t last_report,
                                       uint64_t memory_bytes = 4 * kGiB) {
    std::atomic<bool> stop = false;
    reports_ = 0;
    const EvaluationOptions options{
        {memory_bytes}, {[&](const Progress&) { stop = ++reports_ >= last_report; }, &stop}};
    try {
      return calibrate(Engine(subject.loaded, *subject.backend), subject.chunks, options,
                       system_files(), output_);
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), ErrorKind::kInterrupted) << error.what();
      return std::nullopt;
    }
  }

  Hashes take_result() const {
    Hashes hashes = hash_tree(path("out"));
    remove_path(output_.path);
    return hashes;
  }

  void SetUp() override { system_files().make_directories(path("out")); }

  CalibrationOutput output_{.path = path("out/imatrix"), .has_head = true, .saving_share = 1e9};
  size_t reports_ = 0;
};

TEST_F(StoppedCalibration, GoesOnFromItsLastLayerWithAnyMemory) {
  output_.has_covariances = true;
  for (const std::string& model : {data_path("scribe"), k3_}) {
    const Subject subject(model, 8, 3);
    run_until(subject, SIZE_MAX);
    const size_t all_reports = reports_;
    const Hashes unbroken = take_result();

    ASSERT_FALSE(run_until(subject, all_reports * 3 / 4));
    EXPECT_FALSE(exists(output_.path));
    EXPECT_TRUE(resumes(run_until(subject, SIZE_MAX)));
    EXPECT_LT(reports_, all_reports * 3 / 4);
    EXPECT_EQ(take_result(), unbroken);

    ASSERT_FALSE(run_until(subject, all_reports / 2));
    ASSERT_FALSE(run_until(subject, all_reports / 3, 1));
    EXPECT_TRUE(resumes(run_until(subject, SIZE_MAX, 1)));
    EXPECT_EQ(take_result(), unbroken);
  }
}

TEST_F(StoppedCalibration, GoesOnFromItsLastProbeAndReplacesNothingUntilThen) {
  output_.probed_chunks = 2;
  const Subject subject(data_path("scribe"), 4, 2);
  run_until(subject, SIZE_MAX, 1);
  const size_t all_reports = reports_;
  const Hashes unbroken = take_result();

  write_file(output_.path, "older");
  ASSERT_FALSE(run_until(subject, all_reports * 3 / 4, 1));
  EXPECT_EQ(read_file(output_.path), "older");
  run_until(subject, SIZE_MAX, 1);
  EXPECT_LT(reports_, all_reports / 3);
  EXPECT_EQ(take_result(), unbroken);
}

TEST_F(StoppedCalibration, IsNotTakenUpWithAnotherModelTextOrOptions) {
  extract(k3_, path("store"));
  Subject subject(path("store"), 4, 2);
  run_until(subject, SIZE_MAX, 1);
  const size_t late = reports_ * 3 / 4;
  take_result();
  const std::string expert = path("store/experts/L1-E0.bin");
  for (const std::function<void()>& change : std::vector<std::function<void()>>{
           [&] { subject.chunks.tokens.back() ^= 1; }, [&] { patch_file(expert, 0, "x"); },
           [&] { output_.has_covariances = true; }}) {
    ASSERT_FALSE(run_until(subject, late, 1));
    change();
    EXPECT_FALSE(resumes(run_until(subject, SIZE_MAX)));
    EXPECT_THAT(take_result(), testing::SizeIs(1));
  }
}

TEST_F(Evaluation, FastArithmeticStaysNearTheExact) {
  for (const char* type : {"F16", "Q8_0", "Q4_K_M"}) {
    const std::string model = scribe(type);
    const std::vector<float> exact = Subject(model, 24, 1, {}).logits(0);
    const Subject fast(model, 24, 1, {.is_exact = false, .key_type = &kF16, .value_type = &kF16});
    for (const size_t step : {1, 3, 24}) {
      EXPECT_LT(relative_error(exact, fast.logits(0, step)), 0.03) << type << " by " << step;
    }
  }
}

TEST_F(Evaluation, ANarrowerCacheIsSmallerAndLessExact) {
  const std::vector<float> exact = Subject(data_path("scribe"), 24, 1, {}).logits(0);
  double last_error = 0;
  for (const Codec* type : {&kF16, &kQ8_0, &kQ4_0}) {
    const Subject subject(data_path("scribe"), 24, 1, {.key_type = type});
    const double error = relative_error(exact, subject.logits(0));
    EXPECT_THAT(error, AllOf(testing::Gt(last_error), testing::Lt(0.15))) << type->name;
    last_error = error;
    // Each of three layers keeps a latent of 256 and 32 rotated values, for all of its heads.
    const Sequence sequence(subject.loaded, *subject.backend, 100);
    EXPECT_EQ(subject.backend->usage().held_bytes, type->bytes_for(size_t{3} * 100 * 288));
  }
}

}  // namespace
}  // namespace kconv
