#include <filesystem>

#include "runtime/cpu/cpu_backend.h"
#include "runtime/generation.h"
#include "tests/support/ggufs.h"
#include "tests/support/stores.h"
#include "tests/support/tensors.h"
#include "tests/support/watched_files.h"
#include "verify/verify.h"

namespace kconv {
namespace {

constexpr uint64_t kSlotBytes = 4096;

class TinyK3 : public StoreTest {
 protected:
  std::vector<Token> ids(const std::string& name = "input_ids") const {
    return golden_.at(name).as<Token>();
  }

  // `step` tokens at a time.
  std::vector<float> logits_of(const LoadedModel& loaded, size_t step = 24,
                               size_t threads = 0) const {
    const std::unique_ptr<Backend> backend = make_cpu_backend({threads});
    Sequence sequence(loaded, *backend, 24);
    const std::vector<Token> tokens = ids();
    std::vector<float> logits;
    for (size_t at = 0; at < tokens.size(); at += step) {
      std::ranges::copy(sequence.feed(std::span(tokens).subspan(at, step), Sequence::Logits::kAll),
                        std::back_inserter(logits));
    }
    return logits;
  }
  std::vector<float> logits_of(const std::string& model, const StoreOptions& store = {}) const {
    return logits_of(LoadedModel(system_files(), model, store));
  }
  float error_of(const std::vector<float>& logits, const std::string& golden) const {
    return largest_difference(logits, golden_.at(golden).as<float>());
  }
  std::string failure(const std::string& model) const {
    return failure_of(ErrorKind::kInput, [&] { logits_of(model); });
  }

  std::vector<Token> continuation(const std::string& model) const {
    const LoadedModel loaded(system_files(), model);
    const std::unique_ptr<Backend> backend = make_cpu_backend({});
    Sequence sequence(loaded, *backend, 40);
    std::vector<Token> tokens;
    generate(sequence, Tokenizer(loaded.vocabulary(), model), ids(), {.max_tokens = 16},
             [&](Token token) { tokens.push_back(token); });
    return tokens;
  }

  // The first expert that the prompt is routed to in layer 3.
  std::string routed_file() const {
    return fmt::format("experts/L3-E{}.bin", ids("layer.3.route_ids").front());
  }

 private:
  RawTensors golden_ = read_tensors(data_path("kimi-k3/golden.safetensors"));
};

TEST_F(TinyK3, MatchesTheOfficialCodeFromTheCheckpointAndItsGguf) {
  quantize(k3_, path("a.gguf"));
  for (const std::string& model : {k3_, path("a.gguf")}) {
    for (const size_t step : {24, 3, 1}) {
      EXPECT_LT(error_of(logits_of(LoadedModel(system_files(), model), step), "logits"), 1e-3);
    }
    EXPECT_EQ(continuation(model), ids("greedy_ids"));
  }
}

TEST_F(TinyK3, AttendsToWhatTheIndexerChooses) {
  quantize(k31(), path("a.gguf"));
  EXPECT_EQ(read_gguf(system_files(), path("a.gguf")).metadata.string("general.architecture"),
            "kimi-k31");
  for (const std::string& model : {k31(), path("a.gguf")}) {
    for (const size_t step : {24, 6, 1}) {
      EXPECT_LT(error_of(logits_of(LoadedModel(system_files(), model), step), "k31.logits"), 1e-3);
    }
  }
}

// llama.cpp would have layer 5 attend to what layer 2 chose.
TEST_F(TinyK3, RefusesALatentLayerWithoutAnIndexerOfItsOwn) {
  quantize(k31(), path("a.gguf"));
  RawTensors tensors = gguf_tensors(path("a.gguf"));
  std::erase_if(tensors, [](const auto& entry) { return entry.first.starts_with("blk.5.index"); });
  write_gguf(path("b.gguf"), gguf_keys(path("a.gguf")), tensors);
  EXPECT_THAT(failure(path("b.gguf")), HasSubstr("attention.indexer.types"));
  replace_in_file(k31() + "/config.json", R"("dsa_layers": [3, 6])", R"("dsa_layers": [3])");
  EXPECT_THAT(failure(k31()), HasSubstr("dsa_layers"));
}

TEST_F(TinyK3, GivesTheSameLogitsFromAStoreWithAnyCache) {
  extract(k3_, path("s"));
  EXPECT_EQ(continuation(path("s")), ids("q8.greedy_ids"));
  const std::vector<float> expected = logits_of(LoadedModel(system_files(), path("s")), 2);
  EXPECT_LT(error_of(expected, "q8.logits"), 1e-3);
  double last_rate = -1;
  for (const uint64_t slots : {0, 7, 40, 160}) {
    const LoadedModel loaded(system_files(), path("s/spine.gguf"),
                             {.cache_bytes = slots * kSlotBytes});
    EXPECT_TRUE(logits_of(loaded, 2, 1 + slots % 2) == expected) << slots;
    const ExpertStatistics statistics = loaded.experts()->statistics();
    EXPECT_LE(statistics.held_bytes, std::max<uint64_t>(slots, 1) * kSlotBytes);
    EXPECT_EQ(statistics.read_bytes, (statistics.requests - statistics.hits) * 3264);
    EXPECT_GE(statistics.hit_rate(), last_rate);
    last_rate = statistics.hit_rate();
  }
  EXPECT_GT(last_rate, 0.5);
}

TEST_F(TinyK3, UsesAnIndexerOnlyWithItsOwnSpine) {
  extract(k31(), path("s31"), {.name = "mine"});
  const std::vector<float> sparse = logits_of(path("s31"));
  const std::vector<float> dense = logits_of(path("s31"), {.indexer = "none"});
  EXPECT_LT(error_of(dense, "q8.logits"), 1e-3);
  constexpr size_t kUnaffected = size_t{8} * 640;
  EXPECT_EQ(
      largest_difference(std::span(sparse).first(kUnaffected), std::span(dense).first(kUnaffected)),
      0);
  // Q8_0 moves these logits by 0.2 rms, and leaving the indexer out by far more.
  EXPECT_LT(error_of(sparse, "k31.logits"), error_of(dense, "k31.logits"));

  write_unrecorded_store("s");
  for (const std::string name : {"/k31-indexer.bin", "/k31-indexer.json"}) {
    write_file(path("s" + name), read_file(path("s31" + name)));
  }
  EXPECT_THAT(failure(path("s/k3-spine.gguf")), HasSubstr("may or may not belong to this spine"));
  EXPECT_TRUE(logits_of(path("s/k3-spine.gguf"), {.indexer = "none"}) == dense);
  EXPECT_TRUE(logits_of(path("s/k3-spine.gguf"), {.indexer = path("s/k31-indexer.bin")}) == sparse);
  truncate_file(path("s31/k31-indexer.bin"), 50'000);
  EXPECT_THAT(failure(path("s31")), HasSubstr("k31-indexer.bin: is truncated"));
}

TEST_F(TinyK3, RefusesATextThatNeedsAMissingIndexer) {
  extract(k31(), path("s"), {.name = "mine"});
  const std::vector<float> sparse = logits_of(path("s"));
  // The manifest has the config, with its top-k of 8.
  remove_path(path("s/k31-indexer.json"));
  EXPECT_TRUE(logits_of(path("s")) == sparse);
  move_path(path("s/k31-indexer.bin"), path("far.bin"));
  EXPECT_THAT(failure(path("s")), HasSubstr("k31-indexer.bin: is missing, and K3.1 needs it"));
  EXPECT_LT(error_of(logits_of(path("s"), {.indexer = "none"}), "q8.logits"), 1e-3);

  const LoadedModel loaded(system_files(), path("s"));
  const std::unique_ptr<Backend> backend = make_cpu_backend({});
  Sequence sequence(loaded, *backend, 24);
  const std::vector<Token> tokens = ids();
  const std::vector<float> first =
      sequence.feed(std::span(tokens).first(8), Sequence::Logits::kAll);
  EXPECT_LT(largest_difference(first, std::span(sparse).first(first.size())), 1e-4);
  failure_of(ErrorKind::kInput,
             [&] { sequence.feed(std::span(tokens).first(1), Sequence::Logits::kAll); });

  remove_path(path("s.kconv"));
  EXPECT_THAT(
      failure_of(ErrorKind::kInput, [&] { logits_of(path("s"), {.indexer = path("far.bin")}); }),
      HasSubstr("far.json: is missing"));
}

TEST_F(TinyK3, RefusesAStoreThatWasOnlyPartlyReplaced) {
  write_unrecorded_store("s");
  extract_experts(successor(), {.layers = IndexRange{1, 4},
                                .placement = {.replaced_folders = {path("s/experts")}}});
  EXPECT_THAT(failure(path("s/k3-spine.gguf")), HasSubstr("was only partly replaced"));

  extract(k3_, path("t"));
  extract_experts(
      k3_, {.layers = IndexRange{1, 1}, .placement = {.replaced_folders = {path("t/experts")}}});
  EXPECT_LT(error_of(logits_of(path("t")), "q8.logits"), 1e-3);
}

TEST_F(TinyK3, RefusesAStoreThatHasPartOfAFineTuneOfAFewExperts) {
  extract(k3_, path("s"));
  std::filesystem::copy(k3_, path("tuned"), std::filesystem::copy_options::recursive);
  for (const int layer : {2, 5}) {
    patch_tensor(
        path("tuned"),
        fmt::format("language_model.model.layers.{}.block_sparse_moe.experts.3.w1.weight_packed",
                    layer),
        "tuned");
  }
  const auto replace = [&](IndexRange layers) {
    extract_experts(path("tuned"),
                    {.layers = layers, .placement = {.replaced_folders = {path("s/experts")}}});
  };
  replace({1, 2});
  EXPECT_THAT(failure(path("s")), HasSubstr("was only partly replaced"));
  EXPECT_EQ(verify_artifact(system_files(), path("s"), {}).problems.size(), 1U);
  replace({3, 5});
  EXPECT_FALSE(logits_of(path("s")).empty());
  EXPECT_TRUE(verify_artifact(system_files(), path("s"), {.checksums = true}).problems.empty());
}

TEST_F(TinyK3, RefusesAStoreThatWasOnlyPartlyPutBack) {
  extract(k3_, path("s"));
  std::filesystem::copy(k3_, path("tuned"), std::filesystem::copy_options::recursive);
  patch_tensor(path("tuned"),
               "language_model.model.layers.5.block_sparse_moe.experts.3.w1.weight_packed",
               "tuned");
  const auto replace = [&](const std::string& source, IndexRange layers) {
    extract_experts(source,
                    {.layers = layers, .placement = {.replaced_folders = {path("s/experts")}}});
  };
  replace(path("tuned"), {1, 5});
  for (const IndexRange layers : {IndexRange{1, 2}, IndexRange{3, 4}}) {
    replace(k3_, layers);
    EXPECT_THAT(failure(path("s")), HasSubstr("was only partly replaced"));
    EXPECT_EQ(verify_artifact(system_files(), path("s"), {}).problems.size(), 1U);
  }
  replace(k3_, {5, 5});
  EXPECT_LT(error_of(logits_of(path("s")), "q8.logits"), 1e-3);
  EXPECT_TRUE(verify_artifact(system_files(), path("s"), {.checksums = true}).problems.empty());
}

TEST_F(TinyK3, RefusesAStoreThatWasOnlyPartlyPutBackAfterAStoppedReplacement) {
  extract(k3_, path("s"));
  const ExtractOptions all{.placement = {.replaced_folders = {path("s/experts")}}};
  const ExtractOptions some{.layers = IndexRange{1, 2}, .placement = all.placement};
  const auto stop_at = [&](const char* name, const std::string& source,
                           const ExtractOptions& options) {
    WatchedFiles files;
    files.before = [&](std::string_view operation, const std::string& where) {
      if (operation == "rename" && where.ends_with(name)) fail_resource("failed");
    };
    failure_of(ErrorKind::kResource, [&] { extract_experts(source, options, {}, files); });
  };
  stop_at("L5-E3.bin", successor(), all);
  stop_at("L2-E3.bin", k3_, some);
  extract_experts(k3_, some);
  EXPECT_THAT(failure(path("s")), HasSubstr("was only partly replaced"));
  EXPECT_EQ(verify_artifact(system_files(), path("s"), {}).problems.size(), 1U);
  extract_experts(k3_, all);
  EXPECT_LT(error_of(logits_of(path("s")), "q8.logits"), 1e-3);
}

TEST_F(TinyK3, RefusesAnExpertThatIsReplacedWhileTheStoreIsOpen) {
  extract(k3_, path("s"), {.placement = {{path("a"), path("b")}}});
  const LoadedModel loaded(system_files(), path("s"), {.cache_bytes = 0});
  for (const std::string& name : list_tree(path("b"))) {
    move_path(path("b/" + name), path("a/" + name));
  }
  EXPECT_LT(error_of(logits_of(loaded), "q8.logits"), 1e-3);
  extract(successor(), path("s"), {.placement = {.replaced_folders = {path("a")}}});
  EXPECT_THAT(failure_of(ErrorKind::kInput, [&] { logits_of(loaded); }),
              HasSubstr("has been written since the store was opened"));
}

TEST_F(TinyK3, FindsExpertsThatWereMovedOrSpread) {
  extract(k3_, path("s"), {.is_compact = true});
  move_path(path("s"), path("moved"));
  EXPECT_LT(error_of(logits_of(path("moved/spine.gguf")), "q8.logits"), 1e-3);
  move_path(path("moved/experts"), path("far"));
  EXPECT_THAT(failure(path("moved")), HasSubstr("--experts"));
  EXPECT_LT(error_of(logits_of(path("moved"), {.homes = {path("far")}}), "q8.logits"), 1e-3);
  extract(k3_, path("t"), {.placement = {{path("a"), path("b"), path("c")}}});
  EXPECT_LT(error_of(logits_of(path("t")), "q8.logits"), 1e-3);
}

TEST_F(TinyK3, NamesAnExpertThatIsDamagedShortOrMissing) {
  extract(k3_, path("s"));
  const std::string file = path("s/" + routed_file());
  patch_file(file, 1024, "\xFF");
  EXPECT_THAT(failure(path("s")), HasSubstr(file + ": tensor \"gate scales\" holds NaN"));
  truncate_file(file, 3000);
  EXPECT_THAT(failure(path("s")), HasSubstr(file + ": has 3000 bytes, expected 3264"));
  remove_path(file);
  EXPECT_THAT(failure(path("s")), HasSubstr(file + ": is missing"));
}

TEST_F(TinyK3, RefusesAStoreWhoseExpertsAreBeingReplaced) {
  write_unrecorded_store("s");
  WatchedFiles files;
  files.before = [&](std::string_view operation, const std::string& where) {
    if (operation == "rename" && where.ends_with("L3-E3.bin")) fail_resource("failed");
  };
  failure_of(ErrorKind::kResource, [&] {
    extract_experts(successor(), {.placement = {.replaced_folders = {path("s/experts")}}}, {},
                    files);
  });
  EXPECT_THAT(failure(path("s/k3-spine.gguf")), HasSubstr("may hold old and new experts"));
  link_file(path("s/experts"), path("link"), true);
  EXPECT_THAT(failure_of(ErrorKind::kInput,
                         [&] { logits_of(path("s/k3-spine.gguf"), {.homes = {path("link")}}); }),
              HasSubstr("may hold old and new experts"));
}

TEST_F(TinyK3, TakesNoExpertsOfAnotherCheckpoint) {
  extract(k3_, path("s"));
  move_path(path("s"), path("old"));
  move_path(path("s.kconv"), path("old.kconv"));
  extract_experts(successor(), {.placement = {{path("s/experts")}}});
  EXPECT_LT(error_of(logits_of(path("old")), "q8.logits"), 1e-3);
  EXPECT_THAT(failure_of(ErrorKind::kInput,
                         [&] { logits_of(path("old"), {.homes = {path("s/experts")}}); }),
              HasSubstr("another checkpoint"));
  write_file(path("old.kconv"), "damaged");
  EXPECT_LT(error_of(logits_of(path("old")), "q8.logits"), 1e-3);
}

TEST_F(TinyK3, TokenizesAlikeFromEveryForm) {
  extract(k3_, path("s"));
  quantize(k3_, path("a.gguf"));
  const std::string text = "<|open|>the thin \xFF\xE4 café<|sep|>";
  const std::vector<Token> expected =
      Tokenizer(LoadedModel(system_files(), k3_).vocabulary(), "").encode(text);
  EXPECT_EQ(expected.front(), 387);
  for (const std::string& model : {path("s"), path("a.gguf")}) {
    const Tokenizer tokenizer(LoadedModel(system_files(), model).vocabulary(), model);
    EXPECT_EQ(tokenizer.encode(text), expected);
    EXPECT_EQ(tokenizer.bytes_of(387), "");
    EXPECT_TRUE(tokenizer.ends_generation(385) && tokenizer.ends_generation(386));
  }
}

}  // namespace
}  // namespace kconv
