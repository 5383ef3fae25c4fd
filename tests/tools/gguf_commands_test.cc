// quantize, split, merge and edit as users run them.
#include "tests/support/files.h"
#include "tests/support/ggufs.h"
#include "tests/support/process.h"

namespace kconv {
namespace {

using Words = std::vector<std::string>;

class GgufCommands : public ScratchTest {
 protected:
  GgufCommands() { quantize(data_path("kimi-k2"), f16_, {.types = {.mix = &mix_named("F16")}}); }

  // In the test's folder.
  Outcome kconv(Words words) const {
    words.insert(words.begin(), "kconv");
    return Process(std::move(words), "cd " + path()).wait();
  }

  Outcome expect_success(const Words& words) const {
    Outcome outcome = kconv(words);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome;
  }

  void expect_refusal(const Words& words, int status, const std::string& text) const {
    const Words before = list_tree(path());
    const Outcome outcome = kconv(words);
    EXPECT_EQ(outcome.status, status) << outcome.err;
    EXPECT_THAT(outcome.err,
                AllOf(HasSubstr(text), testing::MatchesRegex("kconv: [^\n]*; [^\n]*\n")));
    EXPECT_EQ(list_tree(path()), before);
  }

  static Json tensor_in(const Json& report, const std::string& name) {
    for (const Json& tensor : report["tensors"].items()) {
      if (tensor["name"].text() == name) return tensor;
    }
    return {};
  }

  const std::string f16_ = path("f16.gguf");
};

TEST_F(GgufCommands, TakeLlamaQuantizesArguments) {
  expect_success({"quantize", "f16.gguf", "a.gguf", "--type", "Q8_0", "--pure"});
  expect_success({"quantize", "--pure", "--max-buffer-size", "1", "f16.gguf", "b.gguf", "7", "1"});
  expect_success({"quantize", "--pure", "f16.gguf", "q8_0", "2"});
  EXPECT_TRUE(read_file(path("a.gguf")) == read_file(path("b.gguf")));
  EXPECT_TRUE(read_file(path("a.gguf")) == read_file(path("ggml-model-Q8_0.gguf")));
}

TEST_F(GgufCommands, TakeNoMistypedTypeForTheOutput) {
  for (const char* word : {"Q4_KM", "q4_0_4_4", "IQ2", "bf8"}) {
    expect_refusal({"quantize", "f16.gguf", word}, 2, word);
  }
  expect_success({"quantize", "f16.gguf", "./Q4_KM"});
  expect_success({"quantize", "f16.gguf", "k2"});
}

TEST_F(GgufCommands, EditKeysAfterPruning) {
  expect_success({"quantize", "f16.gguf", "a.gguf", "--prune-layers", "2", "--override-kv",
                  "deepseek2.block_count=int:2"});
  EXPECT_EQ(gguf_keys(path("a.gguf")).count("deepseek2.block_count"), 2);
  expect_refusal({"quantize", "f16.gguf", "b.gguf", "--remove-kv", "general.architecture"}, 2,
                 "no model loads");
  write_file(path("corpus"), std::string(5 * kMiB, 'a'));
  for (const char* flag : {"--chat-template-file", "--tensor-type-file"}) {
    EXPECT_THAT(kconv({"quantize", "f16.gguf", "b.gguf", flag, "corpus"}).err,
                HasSubstr("more than 4194304 bytes"));
  }
  write_file(path("cut.jinja"), "{{ messages");
  expect_refusal({"quantize", "f16.gguf", "b.gguf", "--chat-template-file", "cut.jinja"}, 2,
                 "Jinja");
  expect_refusal({"quantize", "f16.gguf", "b.gguf", "--override-kv", "a\xFF=int:3"}, 2, "UTF-8");
}

TEST_F(GgufCommands, JudgeSplitsByTheirLatestManifest) {
  for (const auto& [name, type] : {std::pair{"q", "Q8_0"}, {"q.gguf", "Q4_0"}, {"q", "Q5_0"}}) {
    expect_success({"quantize", "f16.gguf", name, type, "--no-tensor-first-split", "--force"});
    expect_success({"verify", "q-00001-of-00002.gguf", "--checksums"});
  }
  expect_success({"split", "f16.gguf", "s", "--no-tensor-first-split"});
  expect_success({"verify", "s.gguf", "--checksums"});
}

TEST_F(GgufCommands, TakeRulesInTheOrderGiven) {
  write_file(path("rules"), "\xEF\xBB\xBF# experts\r\nup_exps=q5_0  down_exps=q5_0\r\n");
  const Json plan =
      kconv({"quantize", "--tensor-type", "up_exps=q8_0", "--tensor-type-file", "rules",
             "--tensor-type", "_exps=q4_1", "--dry-run", "--json", "f16.gguf", "Q4_0"})
          .json();
  EXPECT_EQ(tensor_in(plan, "blk.1.ffn_up_exps.weight")["type"].text(), "Q8_0");
  EXPECT_EQ(tensor_in(plan, "blk.1.ffn_down_exps.weight")["type"].text(), "Q5_0");
  EXPECT_EQ(tensor_in(plan, "blk.1.ffn_gate_exps.weight")["type"].text(), "Q4_1");
  expect_refusal({"quantize", "f16.gguf", "rules", "--tensor-type-file", "rules", "--force"}, 2,
                 "is the same file as the input");
}

TEST_F(GgufCommands, ReportFallbacksErrorsAndTrueBits) {
  const Words command{"quantize", "f16.gguf", "a.gguf", "Q4_K_M"};
  const auto with = [&](const Words& more) {
    Words words = command;
    words.insert(words.end(), more.begin(), more.end());
    return expect_success(words);
  };
  EXPECT_THAT(with({"--dry-run"}).out,
              testing::ContainsRegex(R"(blk\.\*\.attn_q_b\.weight +192 +Q4_K +Q5_0 +3)"));
  EXPECT_TRUE(tensor_in(with({"--dry-run", "--json"}).json(), "output.weight")["error"].is_null());
  const std::string text = with({}).out;
  const Json report = with({"--json"}).json();
  const double bits =
      8.0 * read_file(path("a.gguf")).size() / report["parameters"].number().value_or(0);
  EXPECT_EQ(report["file_bits_per_weight"].number(), bits);
  EXPECT_THAT(text, HasSubstr(fmt::format("{:.3f} bits per weight", bits)));

  ASSERT_EQ(report["tensors"].items().size(), gguf_tensors(f16_).size());
  const Json& worst = *std::ranges::max_element(
      report["tensors"].items(), {}, [](const Json& tensor) { return tensor["error"].number(); });
  EXPECT_THAT(
      text, testing::ContainsRegex(fmt::format("RMS error\n{} +Q4_K +{:.2f}%", worst["name"].text(),
                                               100 * worst["error"].number().value_or(0))));
  const Json query = tensor_in(report, "blk.0.attn_q_b.weight");
  EXPECT_EQ(query["fallback_from"].text(), "Q4_K");
  EXPECT_EQ(query["bits_per_weight"].number(), 5.5);
  EXPECT_EQ(tensor_in(report, "output_norm.weight")["error"].number(), 0);
}

TEST_F(GgufCommands, WarnBeforeTheWork) {
  EXPECT_THAT(expect_success({"quantize", "f16.gguf", "TQ2_0"}).err,
              testing::StartsWith("kconv: warning: TQ2_0 is for models that were trained"));
  EXPECT_THAT(kconv({"quantize", "--dry-run", "--json", "f16.gguf", "IQ1_S"})
                  .json()["warnings"]
                  .items()[0]
                  .text(),
              HasSubstr("needs an importance matrix"));
}

TEST_F(GgufCommands, RefuseArgumentsThatDisagree) {
  write_file(path("empty"), "\n");
  for (const auto& [words, text] : std::vector<std::pair<Words, std::string>>{
           {{}, "OUT is required"},
           {{"a", "Q9"}, "choose one of"},
           {{"a", "Q4_0", "--type", "Q8_0"}, "there is --type too"},
           {{"a", "Q4_0", "many"}, "THREADS: "},
           {{"Q4_0", "a.gguf"}, "write it before Q4_0"},
           {{"a.safetensors", "BF16"}, "names safetensors"},
           {{"a", "Q4_0", "1", "--threads", "2"}, "given as THREADS too"},
           {{"a", "IQ2_XS"}, "needs an importance matrix"},
           {{"a", "COPY", "--tensor-type", "ffn=q8_0"}, "use native"},
           {{"a", "--tensor-type", "mlp=q8_0"}, "matches no tensor"},
           {{"a", "--tensor-type-file", "empty"}, "has no rules"},
           {{"a", "--chat-template-file", "empty"}, "is empty"},
           {{"a", "--include-weights", "x"}, "add --imatrix"},
           {{"a", "--include-weights", "x", "--exclude-weights", "y"}, "give one of them"},
           {{"a", "--keep-split", "--split-max-size", "1G"}, "leaves nothing to choose"},
           {{"a", "--split-max-tensors", "0"}, "give 1 or more"},
           {{"a", "--prune-layers", "1,"}, "--prune-layers: \"\""},
           {{"a", "--override-kv", "k=5"}, "is not KEY=TYPE:VALUE"},
           {{"a", "--override-kv", "k=int:1.5"}, "give a whole number"},
           {{"a", "--override-kv", "k=float:1e99"}, "give a finite number"},
           {{"a", "--override-kv", "k=u8:1"}, "choose int, float"},
           {{"a", "--override-kv", "general.alignment=int:64"}, "cannot be changed"},
           {{"a", "--remove-kv", "k"}, "has no key"},
           {{"f16.gguf", "Q4_0", "--force"}, "is the same file as the input"}}) {
    Words command{"quantize", "f16.gguf"};
    command.insert(command.end(), words.begin(), words.end());
    expect_refusal(command, 2, text);
  }
  expect_refusal({"quantize", data_path("kimi-k2"), "Q4_0"}, 2, "OUT is required when");
  expect_refusal({"quantize", data_path("kimi-k2"), "a", "--keep-split"}, 2, "is not a GGUF");
  expect_refusal({"split", data_path("kimi-k2"), "a"}, 3, "is not a GGUF");
  expect_refusal({"split", "f16.gguf", "a", "--merge", "--split"}, 2, "makes one file");
  expect_refusal({"edit", "f16.gguf"}, 2, "no change is given");
}

TEST_F(GgufCommands, SplitEditAndMerge) {
  expect_success(
      {"split", "f16.gguf", "s.gguf", "--split-max-tensors", "20", "--no-tensor-first-split"});
  EXPECT_EQ(gguf_tensors(path("s-00004-of-00004.gguf")).size(), gguf_tensors(f16_).size());
  expect_refusal({"merge", "s.gguf", "s.gguf", "--force"}, 2, "is the manifest of the input");
  expect_success({"merge", "s-00002-of-00004.gguf", "a.gguf"});
  EXPECT_TRUE(read_file(path("a.gguf")) == read_file(f16_));

  const auto modified = [&](const std::string& name) {
    return system_files().status(path(name)).value_or(FileStatus{}).changed_ns;
  };
  const int64_t before = modified("s-00002-of-00004.gguf");
  write_file(path("template"), "{{ a }}\n");
  const Words edit{"edit", "s.gguf", "--chat-template-file", "template"};
  EXPECT_THAT(expect_success(edit).out, HasSubstr("leaving 3 other splits untouched"));
  EXPECT_THAT(expect_success(edit).out, HasSubstr("has these keys already"));
  EXPECT_EQ(modified("s-00002-of-00004.gguf"), before);
  expect_success({"verify", "s.gguf", "--checksums"});

  expect_success({"quantize", "--keep-split", "s.gguf", "q.gguf", "Q8_0"});
  expect_success({"verify", "q-00004-of-00004.gguf", "--checksums"});
  EXPECT_EQ(gguf_keys(path("q-00001-of-00004.gguf")).string("tokenizer.chat_template"),
            "{{ a }}\n");

  // Splits from elsewhere have no manifest, and may be merged under their own name.
  remove_path(path("s.gguf.kconv"));
  expect_success({"split", "--merge", "s-00001-of-00004.gguf", "s.gguf", "--force"});
  EXPECT_TRUE(gguf_tensors(path("s.gguf")) == gguf_tensors(path("s-00001-of-00004.gguf")));
}

TEST_F(GgufCommands, NameSplitsAfterTheirSourceOrAFolder) {
  write_file(path("folder/config.json"), "{}");
  for (const std::string prefix : {"f16", "folder"}) {
    expect_success({"split", "f16.gguf", prefix, "--no-tensor-first-split"});
    const std::string named = prefix == "f16" ? prefix : "folder-00002-of-00002.gguf";
    expect_success({"edit", named, "--override-kv", "new=bool:true"});
    expect_success({"verify", named, "--checksums"});
    EXPECT_TRUE(gguf_keys(path(prefix + "-00001-of-00002.gguf")).flag("new"));
  }
  expect_success({"verify", "f16.gguf", "--checksums"});
  expect_refusal({"split", "f16.gguf", "f16.gguf", "--force"}, 2, "is the same file as the input");
}

TEST_F(GgufCommands, RefuseTruncatedInput) {
  expect_success({"split", "f16.gguf", "s", "--split-max-tensors", "30"});
  for (const std::string name : {"f16.gguf", "s-00002-of-00002.gguf"}) {
    truncate_file(path(name), read_file(path(name)).size() - 1);
    for (const char* command : {"split", "merge", "quantize"}) {
      expect_refusal({command, name, "out.gguf"}, 3, name + ": is truncated");
    }
  }
  remove_path(path("s-00002-of-00002.gguf"));
  expect_refusal({"merge", "s.gguf", "out.gguf"}, 3, "split 2 of 2 is missing");
}

}  // namespace
}  // namespace kconv
