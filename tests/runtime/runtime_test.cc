#include <cmath>

#include "runtime/cpu/cpu_backend.h"
#include "runtime/cpu/routing.h"
#include "runtime/generation.h"
#include "runtime/loaded_model.h"
#include "tests/support/files.h"
#include "tests/support/jobs.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

class TinyK2 : public ScratchTest {
 protected:
  std::vector<Token> golden_ids(const std::string& name) const {
    const std::vector<int64_t> ids = golden_.at(name).as<int64_t>();
    return {ids.begin(), ids.end()};
  }
  std::vector<float> golden_logits(const std::string& name = "logits") const {
    return golden_.at(name).as<float>();
  }

  std::vector<float> logits_of(const std::string& model, size_t threads = 0) const {
    const LoadedModel loaded(system_files(), model);
    const std::unique_ptr<Backend> backend = make_cpu_backend({threads});
    return Sequence(loaded, *backend, 52).feed(golden_ids("input_ids"), Sequence::Logits::kAll);
  }

  std::string gguf(std::string_view type, const std::string& source = data_path("kimi-k2")) const {
    const std::string out = path(std::string(type) + ".gguf");
    quantize(source, out,
             {.types = {.mix = &mix_named(type)}, .splits = {.most_bytes = 6'000'000}});
    return out;
  }

  std::pair<std::vector<Token>, StopReason> continuation(const std::string& model,
                                                         const GenerationOptions& options,
                                                         size_t context = 100) const {
    const LoadedModel loaded(system_files(), model);
    const std::unique_ptr<Backend> backend = make_cpu_backend({});
    Sequence sequence(loaded, *backend, context);
    std::vector<Token> tokens;
    const StopReason reason =
        generate(sequence, Tokenizer(loaded.vocabulary(), model), golden_ids("input_ids"), options,
                 [&](Token token) { tokens.push_back(token); });
    return {tokens, reason};
  }

 private:
  RawTensors golden_ = read_tensors(data_path("kimi-k2/golden.safetensors"));
};

TEST_F(TinyK2, LogitsMatchTransformersFromEveryBf16Artifact) {
  dequant(data_path("kimi-k2"), path("bf16"));
  for (const std::string& model : {path("bf16"), gguf("BF16"), gguf("F32", path("bf16"))}) {
    EXPECT_LT(largest_difference(logits_of(model), golden_logits()), 1e-3) << model;
  }
}

// The goldens are of weights rounded to BF16, which these are not.
TEST_F(TinyK2, NativeGivesExactlyThePackedCheckpointsLogits) {
  const std::vector<float> packed = logits_of(data_path("kimi-k2"));
  EXPECT_LT(largest_difference(packed, golden_logits()), 0.05);
  EXPECT_TRUE(logits_of(gguf("native"), 1) == packed);
}

TEST_F(TinyK2, RunsFromAStoreAsFromAGgufOfTheSameValues) {
  extract(data_path("kimi-k2"), path("store"));
  const GgufModel spine = read_gguf(system_files(), path("store/spine.gguf"));
  quantize(data_path("kimi-k2"), path("native.gguf"));
  const GgufModel native = read_gguf(system_files(), path("native.gguf"));
  // The spine's own tensors, and the repacked experts in its hole.
  std::vector<GgufTensor> tensors;
  std::string data;
  for (const GgufTensor& own : native.tensors) {
    const GgufTensor& chosen = tensors.emplace_back(
        is_virtual(own.name) ? own
                             : *std::ranges::find(spine.tensors, own.name, &GgufTensor::name));
    data += text_of(MappedSource().view(chosen.data));
    data.resize(round_up(data.size(), kGgufAlignment));
  }
  write_file(path("whole.gguf"), gguf_header(native.metadata, tensors) + data);
  EXPECT_TRUE(logits_of(path("store")) == logits_of(path("whole.gguf")));
}

// In this random model the top token is a toss-up at four bits, so those are judged by all logits.
TEST_F(TinyK2, FourBitLogitsAreAsCloseAsWithLlamaQuantize) {
  const std::vector<float> golden = golden_logits();
  // The relative RMS error of the logits of build 9222's files.
  for (const auto& [type, theirs] :
       std::map<std::string, double>{{"Q4_0", 0.406}, {"Q4_K_M", 0.337}}) {
    EXPECT_LT(relative_error(golden, logits_of(gguf(type))), theirs) << type;
  }
}

TEST_F(TinyK2, WideTypesMostlyAgreeOnTheTopToken) {
  const std::vector<float> golden = golden_logits();
  for (const auto& [type, least] : std::map<std::string, int>{{"F16", 50}, {"Q8_0", 47}}) {
    const std::vector<float> logits = logits_of(gguf(type));
    int same = 0;
    for (size_t row = 0; row < 52; ++row) {
      const auto top = [&](const float* all) {
        return std::max_element(all + 768 * row, all + 768 * (row + 1)) - all;
      };
      same += top(logits.data()) == top(golden.data()) ? 1 : 0;
    }
    EXPECT_GE(same, least) << type;
  }
}

TEST_F(TinyK2, CachedStepsMatchTransformers) {
  const LoadedModel loaded(system_files(), gguf("BF16"));
  const std::unique_ptr<Backend> backend = make_cpu_backend({});
  Sequence sequence(loaded, *backend, 76);
  std::vector<float> logits = sequence.feed(golden_ids("input_ids"));
  for (const Token token : golden_ids("greedy_ids")) {
    std::ranges::copy(sequence.feed({&token, 1}), std::back_inserter(logits));
  }
  EXPECT_LT(
      largest_difference(std::span(logits).first(size_t{24} * 768), golden_logits("greedy_logits")),
      1e-3);
  EXPECT_THAT(failure_of(ErrorKind::kUsage, [&] { sequence.feed(std::array<Token, 1>{1}); }),
              HasSubstr("do not fit"));
}

TEST_F(TinyK2, GeneratesTheGoldenContinuation) {
  for (const std::string& model : {data_path("kimi-k2"), gguf("native"), gguf("BF16")}) {
    EXPECT_EQ(continuation(model, {.max_tokens = 24}),
              std::pair(golden_ids("greedy_ids"), StopReason::kLength));
  }
}

TEST_F(TinyK2, StopsAtTheEndTokenOrAFullContext) {
  const std::vector<Token> golden = golden_ids("greedy_ids");
  const std::string source = copy_of("kimi-k2");
  EXPECT_EQ(continuation(source, {}, 54),
            std::pair(std::vector(golden.begin(), golden.begin() + 3), StopReason::kContext));
  replace_in_file(source + "/config.json", "514", std::to_string(golden[1]));
  EXPECT_EQ(continuation(source, {}), std::pair(std::vector{golden[0]}, StopReason::kEndToken));
}

TEST_F(TinyK2, SamplingFollowsItsSeed) {
  const auto sampled = [&](float temperature, uint64_t seed) {
    return continuation(data_path("kimi-k2"), {6, {temperature, seed}}).first;
  };
  EXPECT_EQ(sampled(2, 1), sampled(2, 1));
  EXPECT_NE(sampled(2, 1), sampled(2, 2));
  EXPECT_EQ(sampled(0.001F, 1), sampled(0, 2));
}

TEST_F(TinyK2, TokenizesAsTiktokenDoes) {
  const Json cases = Json::parse(
      R"({"all":)" + read_file(data_path("kimi-k2/tokenizer_cases.json")) + "}", "cases");
  ASSERT_EQ(cases["all"].items().size(), 8);
  for (const std::string& model : {data_path("kimi-k2"), gguf("native")}) {
    const Tokenizer tokenizer(LoadedModel(system_files(), model).vocabulary(), model);
    for (const Json& example : cases["all"].items()) {
      const std::vector<Token> ids = tokenizer.encode(example["text"].text());
      EXPECT_EQ(JsonWriter().value(Shape(ids.begin(), ids.end())).finish(),
                JsonWriter().value(example["ids"]).finish());
    }
    std::string printed;
    const std::string awkward = "<think>\xFF\xE4 é" + std::string(50'000, 'a');
    for (const Token token : tokenizer.encode(awkward + "<|im_end|>")) {
      printed += tokenizer.bytes_of(token);
    }
    EXPECT_TRUE(printed == awkward);
  }
}

TEST(Networks, ExistForEveryArchitecture) {
  const std::unique_ptr<Backend> backend = make_cpu_backend({});
  for (const Architecture* architecture : all_architectures()) {
    Model keyless;
    keyless.metadata.set_string("general.architecture", architecture->gguf_name);
    // Only a network would ask for one of the architecture's keys.
    EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { make_network(keyless, nullptr, *backend); }),
                testing::HasSubstr(keyless.key("")));
  }
}

TEST(Routing, ChoosesWithinTheBestGroupsAndWeighsWithoutTheBias) {
  const RoutedExperts experts{.used = 2, .groups = 2, .used_groups = 1, .scale = 3};
  // Scores are 0.88, 0.12, 0.12 and 0.5, 0.5, 0.5. The best expert is in the worse group.
  const std::vector<Route> routes =
      choose_experts(experts, std::array{2.0F, -2.0F, -2.0F, 0.0F, 0.0F, 0.0F},
                     std::array{0.0F, 0.0F, 0.0F, 0.0F, 0.1F, 0.2F});
  ASSERT_EQ(routes.size(), 2);
  EXPECT_EQ(routes[0].expert, 5);
  EXPECT_EQ(routes[1].expert, 4);
  EXPECT_FLOAT_EQ(routes[0].weight, 1.5F);
}

TEST(Routing, RanksGroupsByTheirBestWhereThereIsNoBias) {
  const RoutedExperts experts{
      .used = 1, .groups = 2, .used_groups = 1, .normalizes = false, .is_softmax = true};
  // Scores are 0.4, 0.05 and 0.3, 0.25.
  const std::vector<Route> routes =
      choose_experts(experts, std::array{std::log(8.0F), 0.0F, std::log(6.0F), std::log(5.0F)}, {});
  ASSERT_EQ(routes.size(), 1);
  EXPECT_EQ(routes[0].expert, 0);
  EXPECT_NEAR(routes[0].weight, 0.4F, 1e-6);
}

}  // namespace
}  // namespace kconv
