// What verify and compare must not call plain ok, since they judged only part of it.
#include "tests/support/commands.h"
#include "tests/support/verdicts.h"

namespace kconv {
namespace {

TEST_F(FalsePass, ZerosInTheSourceAreRepeated) {
  const std::string source = case_model("eos-list");
  const std::string name = "model.layers.0.mlp.up_proj.weight";
  patch_tensor(source, name, std::string(read_tensors(source).at(name).bytes.size(), '\0'));
  quantize(source, path("a.gguf"));
  for (const VerifyOptions& options : {VerifyOptions{.checksums = true}, {.source = source}}) {
    EXPECT_THAT(verdict("a.gguf", options).warnings, ElementsAre(HasSubstr(name)));
  }
  remove_path(path("a.gguf.kconv"));
  EXPECT_THAT(problems("a.gguf", {.source = source}), IsEmpty());
  EXPECT_THAT(verdict("a.gguf", {.source = source}).warnings, ElementsAre(HasSubstr(name)));
}

TEST_F(FalsePass, AStoresPartsWithoutManifestsAreCheckedOrNamed) {
  extract_experts(k31(), {.placement = {{path("s/experts")}}});
  write_spine(k31(), path("s/k31-spine.gguf"), {"experts"});
  remove_path(path("s/k31-spine.gguf.kconv"));
  EXPECT_THAT(problems("s", {}), ElementsAre("missing "));

  extract(k31(), path("whole"));
  for (const std::string name : {"/k31-indexer.bin", "/k31-indexer.json"}) {
    write_file(path("s" + name), read_file(path("whole" + name)));
  }
  EXPECT_THAT(problems("s", {.checksums = true}), ElementsAre("unchecked "));
  patch_file(path("s/k31-indexer.bin"), 5'000, "damage");
  EXPECT_THAT(problems("s", {.checksums = true}), ElementsAre("unchecked ", "bad_checksum "));

  // Only the source says that this spine needs an indexer.
  move_path(path("s/k31-spine.gguf"), path("s/spine.gguf"));
  remove_path(path("s/k31-indexer.bin"));
  EXPECT_THAT(problems("s", {.source = k31(), .sample = 1}), ElementsAre("missing "));
}

TEST_F(FalsePass, APartOfASpineIsNotPlainOk) {
  extract_experts(k3_, {.placement = {{path("s/experts")}}});
  write_spine(k3_, path("s/spine.gguf"), {.primary_folder = "experts", .layers = 2});
  EXPECT_THAT(verdict("s", {.checksums = true}).warnings, ElementsAre(HasSubstr("only part of")));
}

using VerdictLine = CommandTest<FalsePass>;

TEST_F(VerdictLine, IsNotPlainOkAfterAPartialCheck) {
  quantize(case_model("eos-list"), path("a.gguf"));
  for (const std::string flags :
       {"", " --source eos-list --sample 2", " --source eos-list --sample 500"}) {
    EXPECT_THAT(succeeds("kconv verify a.gguf" + flags).out, HasSubstr("ok as far as checked"));
    EXPECT_EQ(succeeds("kconv verify a.gguf --json" + flags).json()["complete"].boolean(), false);
  }
  EXPECT_THAT(succeeds("kconv verify a.gguf --source eos-list").out, HasSubstr("a.gguf: ok, "));
}

TEST_F(VerdictLine, CompareSaysThatItDidNotJudgeAnIndexer) {
  // Its top-k is 8.
  const std::string line =
      fmt::format("krun compare --json --max-kl 0 --chunks 1 -m {0} --base {0} -c ", k31());
  EXPECT_EQ(succeeds(line + "8").json()["unjudged_indexer"].boolean(), true);
  EXPECT_EQ(succeeds(line + "10").json()["unjudged_indexer"].boolean(), false);
}

TEST_F(VerdictLine, ASavedBaseKnowsThatItsIndexerHadNoEffect) {
  succeeds(fmt::format("krun perplexity -m {} --chunks 1 -c 8 --save-base base", k31()));
  const std::string line = "krun compare --json --max-kl 1 --base base -m " + k3_;
  EXPECT_EQ(succeeds(line).json()["unjudged_indexer"].boolean(), true);
}

TEST_F(VerdictLine, CompareNamesWhatDiffersBeyondItsChunks) {
  const std::string plain = case_model("dynamic-rope");
  const auto edited = [&](const std::string& name, std::string_view from, std::string_view to) {
    replace_in_file(copy_of("checkpoints/dynamic-rope/Willow-River-Mini", name) + "/config.json",
                    from, to);
  };
  edited("window", R"("llama")", R"("mistral", "sliding_window": 15)");
  replace_in_file(path("window/config.json"), "Llama", "Mistral");
  edited(
      "rope", R"("dynamic")",
      R"("llama3", "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 256)");
  const auto verdict_of = [&](const std::string& model, const std::string& rest) {
    const Json report =
        succeeds(
            fmt::format("krun compare --json --max-kl 99 --chunks 1 -m {} --base {}", model, rest))
            .json();
    std::string text = report["verdict"].text();
    for (const Json& name : report["unjudged_settings"].items()) text += ": " + name.text();
    return text;
  };
  // The last position that is scored sees 15 tokens in a chunk of 16.
  EXPECT_EQ(verdict_of(plain, "window -c 16 --save-base w"), "partly_judged: sliding window");
  EXPECT_EQ(verdict_of(plain, "w"), "partly_judged: sliding window");
  EXPECT_EQ(verdict_of(plain, "window -c 17"), "passed");
  EXPECT_EQ(verdict_of("window", "w"), "partly_judged");  // it is its own base
  quantize(path("window"), path("window.gguf"));
  EXPECT_EQ(verdict_of("window.gguf", "w"), "passed");

  succeeds("krun perplexity -m rope --chunks 1 -c 16 --save-base r");
  quantize(path("rope"), path("rope.gguf"));
  EXPECT_EQ(verdict_of(plain, "r"), "partly_judged: RoPE");
  EXPECT_EQ(verdict_of("rope.gguf", "r"), "passed");
  EXPECT_EQ(verdict_of(plain, "rope -c 512"), "passed");
}

TEST_F(VerdictLine, CompareDoesNotPassAnEmbeddingThatTheTextLacksNorAModelAsItsOwnBase) {
  const auto report_of = [&](const std::string& model, const std::string& base = "base") {
    return succeeds(fmt::format("krun compare --json --max-kl 0 --chunks 1 -c 4 -m {} --base {}",
                                model, base))
        .json();
  };
  copy_of("checkpoints/dynamic-rope/Willow-River-Mini", "base");
  copy_of("checkpoints/dynamic-rope/Willow-River-Mini", "copy");
  EXPECT_EQ(report_of("copy", "base --save-base saved")["verdict"].text(), "passed");
  EXPECT_EQ(report_of("copy", "saved")["verdict"].text(), "passed");
  EXPECT_EQ(report_of("./base/")["verdict"].text(), "partly_judged");
  edit_tensors(path("copy"), [](RawTensors& tensors) {
    RawTensor& table = tensors.at("model.embed_tokens.weight");
    std::fill_n(table.bytes.rbegin(), table.bytes.size() / table.shape.front(), 0);
  });
  EXPECT_EQ(report_of("copy", "saved")["verdict"].text(), "partly_judged");
  const Json report = report_of("copy");
  EXPECT_EQ(report["verdict"].text(), "partly_judged");
  ASSERT_EQ(report["unjudged_settings"].items().size(), 1);
  EXPECT_EQ(report["unjudged_settings"].items()[0].text(), "embeddings");
}

TEST_F(VerdictLine, CompareDoesNotPassWhatFollowsTheStates) {
  const auto verdict_of = [&](const std::string& model, const std::string& rest) {
    return typed(fmt::format("krun compare --json --max-kl 99 --chunks 1 -c 16 -m {} --base {}",
                             model, rest))
        .json()["verdict"]
        .text();
  };
  const std::string embedder = case_model("qwen3-embedding");
  quantize(embedder, path("a.gguf"));
  succeeds("kconv quantize " + embedder + " b.gguf --override-kv qwen3.pooling_type=int:1");
  EXPECT_EQ(verdict_of("a.gguf", embedder + " --save-base saved"), "passed");
  EXPECT_EQ(verdict_of("a.gguf", "saved"), "passed");
  EXPECT_EQ(verdict_of("b.gguf", embedder), "failed");
  EXPECT_EQ(verdict_of("b.gguf", "saved"), "failed");

  const std::string reranker = case_model("qwen3-reranker");
  quantize(reranker, path("c.gguf"));
  EXPECT_EQ(verdict_of("c.gguf", reranker), "partly_judged");
}

// With this vocabulary, Qwen2's pattern cuts English as Kimi's does.
TEST_F(VerdictLine, CompareFailsAPreTokenizerThatDiffersOnlyBeyondEnglish) {
  const std::string source = data_path("scribe");
  succeeds("kconv quantize " + source + " other.gguf --type Q8_0 --pre-tokenizer qwen2");
  succeeds("krun perplexity --chunks 1 -c 8 --save-base saved -m " + source);
  for (const std::string& base : {source, path("saved")}) {
    const Outcome result =
        typed("krun compare -m other.gguf --chunks 1 -c 8 --max-kl 99 --base " + base);
    EXPECT_EQ(result.status, 1);
    EXPECT_THAT(result.err, HasSubstr("its vocabulary is not that of"));
  }
}

TEST_F(VerdictLine, CompareNamesAVisionTowerThatItDidNotRun) {
  copy_of("kimi-k3", "a");
  const Json report = succeeds("krun compare --json --max-kl 99 --chunks 1 -c 16 -m a --base " +
                               data_path("kimi-k3"))
                          .json();
  ASSERT_EQ(report["unjudged_settings"].items().size(), 1);
  EXPECT_EQ(report["unjudged_settings"].items()[0].text(), "vision");
}

TEST_F(VerdictLine, AQuickRepairDoesNotVouchForTheSource) {
  patch_tensor(copy_of("kimi-k2", "bad"), "lm_head.weight", "a<");
  succeeds("kconv quantize bad a.gguf --name k2");
  const std::string line =
      "kconv verify a.gguf --checksums --repair --source " + data_path("kimi-k2");
  EXPECT_THAT(succeeds(line).out, HasSubstr("ok as far as checked"));
  EXPECT_THAT(succeeds(line + " --force").out, HasSubstr("repaired: "));
}

}  // namespace
}  // namespace kconv
