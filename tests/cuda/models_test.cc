// Whole models on the CUDA backend, against the goldens and the CPU's backend.
#include "runtime/cpu/cpu_backend.h"
#include "runtime/eval/bundled_text.h"
#include "runtime/eval/calibration.h"
#include "runtime/sequence.h"
#include "tests/support/decoders.h"
#include "tests/support/ggufs.h"
#include "tests/support/problems.h"

namespace kconv {
namespace {

class Models : public GpuTest {
 protected:
  // A prompt, two tokens together, and the last by itself.
  static std::vector<float> logits_of(const std::string& model, Backend& backend,
                                      std::span<const Token> tokens) {
    const LoadedModel loaded(system_files(), model);
    Sequence sequence(loaded, backend, tokens.size());
    std::vector<float> logits;
    for (const size_t count : {tokens.size() - 3, size_t{2}, size_t{1}}) {
      std::ranges::copy(
          sequence.feed(tokens.subspan(sequence.tokens().size(), count), Sequence::Logits::kAll),
          std::back_inserter(logits));
    }
    return logits;
  }

  static float k3_error(const std::string& model, const std::string& name, const GpuOptions& gpu) {
    const RawTensors golden = read_tensors(data_path("kimi-k3/golden.safetensors"));
    return largest_difference(
        logits_of(model, *make_cuda_backend({}, gpu), golden.at("input_ids").as<Token>()),
        golden.at(name).as<float>());
  }

  // K2's experts take 110 KB each in four bits, and K3's 3 KB.
  static constexpr GpuOptions kTwoK2Experts{.weight_bytes = 250'000, .transfer_bytes = 32 * kKiB};
  static constexpr GpuOptions kThreeK3Experts{.weight_bytes = 10'000, .transfer_bytes = 2 * kKiB};
};

TEST_F(Models, K2MatchesTransformersWithAnyMemory) {
  const RawTensors golden = read_tensors(data_path("kimi-k2/golden.safetensors"));
  const std::vector<int64_t> ids = golden.at("input_ids").as<int64_t>();
  dequant(data_path("kimi-k2"), path("bf16"));
  for (const GpuOptions& gpu : {GpuOptions{}, kTwoK2Experts}) {
    const std::vector<float> logits = logits_of(path("bf16"), *make_cuda_backend({}, gpu),
                                                std::vector<Token>(ids.begin(), ids.end()));
    EXPECT_LT(largest_difference(logits, golden.at("logits").as<float>()), 1e-3);
  }
}

TEST_F(Models, K3MatchesTheOfficialCode) { EXPECT_LT(k3_error(k3_, "logits", {}), 1e-3); }

TEST_F(Models, K3MatchesItFromAStoreThatIsLargerThanTheCache) {
  extract(k3_, path("store"));
  EXPECT_LT(k3_error(path("store"), "q8.logits", kThreeK3Experts), 1e-3);
}

TEST_F(Models, K31AttendsToWhatTheIndexerChooses) {
  quantize(k31(), path("k31.gguf"));
  EXPECT_LT(k3_error(path("k31.gguf"), "k31.logits", kThreeK3Experts), 1e-3);
}

TEST_F(Models, OtherArchitecturesMatchTheCpu) {
  write_decoder(path("qwen"), "Qwen3MoeForCausalLM",
                R"("use_sliding_window": true, "sliding_window": 3)");
  write_decoder(path("mixtral"), "MixtralForCausalLM");
  quantize(data_path("kimi-k2"), path("unsplit.gguf"),
           {.types = {.mix = &mix_named("Q8_0")}, .unsplits_mla = true});
  const std::vector<Token> tokens{5, 300, 7, 7, 90, 41};
  for (const char* name : {"qwen", "mixtral", "unsplit.gguf"}) {
    EXPECT_LT(largest_difference(logits_of(path(name), *make_cuda_backend({}), tokens),
                                 logits_of(path(name), *make_cpu_backend({}), tokens)),
              1e-3)
        << name;
  }
}

// The experts alone, since a whole model takes the stand-in long.
TEST_F(Models, ExpertFilesAreMultipliedAsTheyAre) {
  const auto check = [&](const std::string& source, const std::string& store) {
    extract(source, path(store));
    const LoadedModel loaded(system_files(), path(store));
    const Spine& spine = loaded.experts()->spine();
    const auto solve = [&](Backend& backend) {
      const std::string block = fmt::format("blk.{}.", spine.geometry.first_layer);
      const TensorPtr router = loaded.model().find(block + "ffn_gate_inp.weight");
      const RoutedExperts experts{
          .router = backend.load("", router),
          .bias = backend.load("", loaded.model().find(block + "exp_probs_b.bias")),
          .cache = loaded.experts(),
          .layer = spine.geometry.first_layer,
          .count = router->rows(),
          .width = spine.gate_shape[0],
          .used = 1};
      // Nine tokens of one expert go to cuBLAS.
      std::vector<float> states;
      for (size_t token = 0; token < 11; ++token) {
        std::ranges::copy(gaussian(router->columns(), std::max<size_t>(token, 8), 1),
                          std::back_inserter(states));
      }
      const Activations sum = random_values(backend, 11, spine.gate_shape[1], 1, 1e-9F);
      backend.add_experts(experts,
                          *backend.route(experts, placed(backend, router->columns(), states)),
                          random_values(backend, 11, spine.gate_shape[1], 2), sum);
      return downloaded(backend, sum);
    };
    const std::vector<float> expected = solve(*make_cpu_backend({}));
    EXPECT_LT(relative_error(expected, solve(*make_cuda_backend({}))), 1e-5) << store;
    EXPECT_LT(relative_error(expected, solve(*make_cuda_backend({.is_exact = false}))), 0.02)
        << store;
  };
  check(k3_, "mxfp4");
  check(data_path("kimi-k2"), "int4");
  const std::string source = copy_of("kimi-k2");
  replace_in_file(source + "/config.json", "\"group_size\": 32", "\"group_size\": 128");
  edit_tensors(source, [&](RawTensors& tensors) {
    for (auto& [name, tensor] : tensors) {
      if (!name.ends_with("weight_scale")) continue;
      const Shape shape{tensor.shape[0], tensor.shape[1] / 4};
      tensor = float_tensor(kF16, shape, gaussian(element_count(shape), name.size()));
    }
  });
  check(source, "groups of 128 in F16");
}

TEST_F(Models, AComparisonJudgesTheSameExpertsAsOnTheCpu) {
  const LoadedModel loaded(system_files(), k3_);
  const Chunks chunks = cut_into_chunks(Tokenizer(loaded.vocabulary(), k3_), kBundledText, 6, 1);
  const auto coverage_on = [&](Backend& backend) {
    const std::unique_ptr<Predictions> predictions = predict_with(loaded, backend, chunks);
    measure_perplexity(*predictions, chunks, {});
    return predictions->coverage();
  };
  EXPECT_THAT(
      coverage_on(*make_cuda_backend({.is_streamed = true}, kThreeK3Experts)),
      AllOf(Not(IsEmpty()), testing::Eq(coverage_on(*make_cpu_backend({.is_streamed = true})))));
}

TEST_F(Models, CalibrationMatchesTheCpus) {
  const auto calibrated = [&](Backend& backend, const std::string& name) {
    const LoadedModel loaded(system_files(), k3_);
    const Chunks chunks = cut_into_chunks(Tokenizer(loaded.vocabulary(), k3_), kBundledText, 6, 2);
    calibrate(Engine(loaded, backend), chunks, {}, system_files(),
              {.path = path(name), .has_covariances = true, .probed_chunks = 1});
    return gguf_tensors(path(name));
  };
  const RawTensors expected = calibrated(*make_cpu_backend({.is_streamed = true}), "cpu");
  const RawTensors found =
      calibrated(*make_cuda_backend({.is_streamed = true}, kThreeK3Experts), "gpu");
  ASSERT_EQ(found.size(), expected.size());
  for (const auto& [name, tensor] : expected) {
    EXPECT_LT(relative_error(tensor.as<float>(), found.at(name).as<float>()),
              name == "sensitivities" ? 1e-2 : 1e-4)
        << name;
  }
}

}  // namespace
}  // namespace kconv
