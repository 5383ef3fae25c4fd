// perplexity, compare, imatrix and bench as users run them, on the bundled model.
#include <unistd.h>

#include <bit>
#include <csignal>
#include <numeric>

#include "runtime/eval/bundled_text.h"
#include "runtime/loaded_model.h"
#include "tests/support/commands.h"
#include "tests/support/ggufs.h"

namespace kconv {
namespace {

double number(const Json& value) { return value.number().value_or(NAN); }

class Evaluating : public CommandTest<> {
 protected:
  Evaluating() {
    copy_of("scribe", "scribe");
    write_file(path("text"), kBundledText);
  }

  Outcome compare(const std::string& model, const std::string& flags = "") const {
    return typed("krun compare --base scribe -c 32 --chunks 4 -m " + model + flags);
  }

  // The repacked model, with one tensor or its keys changed.
  void write_variant(const std::function<void(GgufMetadata&, RawTensors&)>& change) const {
    succeeds("kconv quantize scribe native.gguf");
    GgufMetadata keys = gguf_keys(path("native.gguf"));
    RawTensors tensors = gguf_tensors(path("native.gguf"));
    change(keys, tensors);
    write_gguf(path("variant.gguf"), keys, tensors);
  }

  void expect_gate_to_fail_at(const std::string& layer) const {
    const Outcome outcome = compare("variant.gguf", " --max-kl 0.01 --layers");
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.err, HasSubstr("variant.gguf: the KL divergence of"));
    EXPECT_THAT(outcome.out, HasSubstr("They part in layer " + layer));
  }

  // As the refusal of a lower one names it.
  std::string least_memory(const std::string& line) const {
    const Outcome refusal = typed(line + " --max-memory 1MiB");
    EXPECT_EQ(refusal.status, 2);
    const size_t start = refusal.err.find("raise it to ") + 12;
    return refusal.err.substr(start, refusal.err.find(',', start) - start);
  }
};

TEST_F(Evaluating, FindsNoDifferenceInALosslessRepack) {
  succeeds("kconv quantize scribe native.gguf");
  const Json report = compare("native.gguf", " --max-kl 0 --max-ppl-increase 0% --json").json();
  EXPECT_EQ(report["ok"].boolean(), true);
  EXPECT_EQ(report["scored_tokens"].count(), 4 * 15);
  EXPECT_EQ(number(report["kl_max"]), 0);
  EXPECT_EQ(number(report["top_token_agreement"]), 1);
  EXPECT_EQ(report["identical_continuations"].count(), 5);
  EXPECT_EQ(report["layer_differences"].items().size(), 3);
}

TEST_F(Evaluating, AContextOfZeroIsTheDefault) {
  const Json report = succeeds("krun perplexity -m scribe -c 0 --chunks 1 --json").json();
  EXPECT_EQ(report["chunk_tokens"].count(), 512);
}

TEST_F(Evaluating, PassesAStoreAndFailsTwoBits) {
  succeeds("kconv extract scribe store");
  EXPECT_EQ(compare("store", " --max-kl 0.01 --max-ppl-increase 5").status, 0);
  succeeds("kconv quantize scribe q2.gguf Q2_K");
  const Outcome outcome = compare("q2.gguf", " --max-kl 0.01 --max-ppl-increase 1000 --json");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(outcome.json()["failures"].items().size(), 1);
}

TEST_F(Evaluating, GateFailsOnSwappedExperts) {
  write_variant([](GgufMetadata&, RawTensors& tensors) {
    for (const std::string role : {"gate", "up", "down"}) {
      RawTensor& experts = tensors.at("blk.1.ffn_" + role + "_exps.weight");
      char* first = experts.bytes.data();
      const size_t size = experts.bytes.size() / experts.shape.front();
      std::swap_ranges(first, first + size, first + size);
    }
  });
  expect_gate_to_fail_at("1");
}

TEST_F(Evaluating, GateFailsOnAZeroedTensor) {
  write_variant([](GgufMetadata&, RawTensors& tensors) {
    std::ranges::fill(tensors.at("blk.2.attn_output.weight").bytes, '\0');
  });
  expect_gate_to_fail_at("2");
  EXPECT_THAT(compare("variant.gguf", " --max-ppl-increase 1").err,
              HasSubstr("the perplexity rises by"));
}

TEST_F(Evaluating, GateFailsOnSwappedNibbles) {
  write_variant([](GgufMetadata&, RawTensors& tensors) {
    std::string& blocks = tensors.at("blk.2.ffn_up_exps.weight").bytes;
    for (size_t at = 0; at < blocks.size(); ++at) {
      if (at % kQ4_0.block_bytes < 2) continue;
      blocks[at] = static_cast<char>(std::rotl(static_cast<uint8_t>(blocks[at]), 4));
    }
  });
  expect_gate_to_fail_at("2");
}

TEST_F(Evaluating, GateFailsOnAWrongVocabularyWithNoLimitGiven) {
  write_variant([](GgufMetadata& keys, RawTensors&) {
    const std::vector<std::string_view> stored = keys.strings("tokenizer.ggml.tokens");
    std::vector<std::string> tokens(stored.begin(), stored.end());
    std::swap(tokens[1900], tokens[1901]);
    keys.set_strings("tokenizer.ggml.tokens", tokens);
  });
  succeeds("krun perplexity -m scribe -c 8 --chunks 1 --save-base saved");
  for (const Outcome& outcome :
       {compare("variant.gguf"), typed("krun compare -m variant.gguf --base saved")}) {
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.err, HasSubstr("variant.gguf: its vocabulary is not that of"));
  }
}

TEST_F(Evaluating, GateFailsOnSwappedControlTokens) {
  write_variant([](GgufMetadata& keys, RawTensors&) {
    const std::vector<std::string_view> stored = keys.strings("tokenizer.ggml.tokens");
    std::vector<std::string> tokens(stored.begin(), stored.end());
    const uint64_t end = keys.count("tokenizer.ggml.eos_token_id");
    std::swap(tokens.at(end), tokens.at(end - 1));
    keys.set_strings("tokenizer.ggml.tokens", tokens);
  });
  EXPECT_THAT(compare("variant.gguf").err,
              HasSubstr("variant.gguf: its vocabulary is not that of"));
}

TEST_F(Evaluating, FindsAStoresExpertsOnEitherSide) {
  succeeds("kconv extract scribe store");
  move_path(path("store/experts"), path("far"));
  succeeds("krun compare -c 8 --chunks 1 -m store/spine.gguf --base scribe --experts far");
  succeeds("krun compare -c 8 --chunks 1 -m scribe --base store/spine.gguf --experts far");
  expect_refusal("krun compare -m scribe --base scribe --experts far", 2, "is not a spine");
}

TEST_F(Evaluating, TellsTooNarrowACacheFromDamage) {
  write_variant([](GgufMetadata&, RawTensors& tensors) {
    RawTensor& gains = tensors.at("blk.1.attn_kv_a_norm.weight");
    gains = float_tensor(kF32, gains.shape, std::vector<float>(gains.shape.back(), 131072));
  });
  expect_refusal("krun -m variant.gguf -p Hi", 3,
                 "too large for the cache, first in the attention of layer 1");
  succeeds("krun -m variant.gguf -p Hi -n 2 -ctk bf16");
}

TEST_F(Evaluating, NamesTheFirstLayerThatIsNotFinite) {
  write_variant([](GgufMetadata&, RawTensors& tensors) {
    for (const char* name : {"blk.1.ffn_down_shexp.weight", "blk.2.attn_output.weight"}) {
      std::ranges::fill(tensors.at(name).bytes, '\x7F');  // finite, but sums of them are not
    }
  });
  for (const std::string command :
       {"-p Hi", "-p Hi --exact", "bench -p 8", "perplexity -c 8 --chunks 1 --save-base saved",
        "compare -c 8 --chunks 1 --base scribe", "imatrix -f text -c 8 --chunks 1 -o imatrix"}) {
    expect_refusal("krun " + command + " -m variant.gguf", 3,
                   "variant.gguf: gives values that are not finite, first in the feed-forward "
                   "network of layer 1");
  }
}

TEST_F(Evaluating, ASavedBaseGivesTheSameReport) {
  succeeds("kconv quantize scribe q4.gguf Q4_0");
  const Outcome direct = compare("q4.gguf", " --json --save-base first");
  EXPECT_GT(number(direct.json()["kl_mean"]), 0);
  const Json alone =
      succeeds("krun perplexity -m scribe -c 32 --chunks 4 --save-base second --json").json();
  EXPECT_EQ(number(alone["perplexity"]), number(direct.json()["base_perplexity"]));
  EXPECT_TRUE(read_file(path("first")) == read_file(path("second")));
  remove_path(path("scribe"));
  EXPECT_EQ(succeeds("krun compare -m q4.gguf --base first -f text --json").out, direct.out);
  EXPECT_EQ(
      succeeds("krun compare -m q4.gguf --base first --chunks 1 --json").json()["chunks"].count(),
      1);
}

TEST_F(Evaluating, OpensABaseOfTheFirstVersion) {
  const Json report =
      succeeds("krun compare -m scribe --json --base " + data_path("stored/base-v1.gguf")).json();
  EXPECT_LT(number(report["kl_max"]), 1e-5);
  EXPECT_EQ(report["identical_continuations"].count(), 5);
  EXPECT_LT(number(report["layer_differences"].items().back()), 1e-4);
}

TEST_F(Evaluating, RefusesWhatItCannotDoAndLosesNothing) {
  succeeds("krun perplexity -m scribe -c 8 --chunks 2 --save-base saved");
  write_file(path("short"), "In the beginning");
  write_file(path("cut"), read_file(path("saved")).substr(0, 5000));
  write_file(path("zeroed"), read_file(path("saved")));
  patch_file(path("zeroed"), 4096, std::string(512, '\0'));
  GgufMetadata keys = gguf_keys(path("saved"));
  keys.set_u32("base.chunk_size", 4);
  write_gguf(path("damaged"), keys, gguf_tensors(path("saved")));
  keys.set_u32("base.version", 2);
  write_gguf(path("later"), keys, gguf_tensors(path("saved")));
  for (const auto& [line, status, text] :
       std::initializer_list<std::tuple<std::string, int, std::string>>{
           {"perplexity -f short", 3, "short: is shorter than one chunk of 512"},
           {"perplexity -c 3", 2, "--ctx-size: 3 is too short"},
           {"perplexity -c 513", 2, "has a context of 512 tokens"},
           {"perplexity --chunks 0", 2, "--chunks: is 0"},
           {"perplexity --save-base saved", 2, "add --force"},
           {"perplexity --save-base scribe/config.json --force", 2, "same file as the input"},
           {"perplexity --save-base short/saved", 4, "cannot be created"},
           {"compare --base saved -c 16", 2, "saved with chunks of 8"},
           {"compare --base saved -f short", 2, "short: is not the text"},
           {"compare --base saved --save-base again", 2, "already a saved base"},
           {"compare --base cut", 3, "cut: is damaged"},
           {"compare --base zeroed", 3, "zeroed: is damaged"},
           {"perplexity --save-base out/", 2, "names a folder"},
           {"perplexity --save-base L1-E0.bin --force", 2, "an expert file"},
           {"perplexity --save-base scribe.kconv --force", 2, "name of a manifest"},
           {"compare --base damaged", 3, "damaged: is damaged"},
           {"compare --base later", 3, "later krun"},
           {"imatrix -o out", 2, "a text is required"},
           {"imatrix -f text -o text --force", 2, "same file as the input"},
           {"imatrix -f text -o out --max-memory 1MiB", 2, "--max-memory"},
           {"bench -p 513", 2, "lower --prompt-tokens"},
           {"bench --cache-type-k q3_k", 2, "is not a cache type"}}) {
    expect_refusal("krun " + line + " -m scribe", status, text);
  }
  expect_refusal("krun perplexity -m saved", 2, "is a saved base");
}

TEST_F(Evaluating, AnImatrixCountsEachExpertsTokensAndLowersTheErrorThatItWeighs) {
  const Json report =
      succeeds("krun imatrix -m scribe -f text -c 64 --chunks 8 -o imatrix --json").json();
  EXPECT_EQ(report["unreached_experts"].count(), 0);
  const RawTensors tensors = gguf_tensors(path("imatrix"));
  ASSERT_EQ(report["coverage"].items().size(), 2);
  for (const Json& layer : report["coverage"].items()) {
    std::vector<float> reported;
    for (const Json& count : layer["tokens"].items()) {
      reported.push_back(static_cast<float>(number(count)));
    }
    EXPECT_EQ(std::accumulate(reported.begin(), reported.end(), 0.0), 2 * 64 * 8);
    EXPECT_EQ(tensors.at(layer["layer"].text() + ".ffn_up_exps.weight.counts").as<float>(),
              reported);
  }
  EXPECT_THAT(tensors.at("blk.0.ffn_down.weight.counts").as<float>(), ElementsAre(64 * 8));

  succeeds("kconv quantize scribe plain.gguf Q2_K");
  succeeds("kconv quantize --imatrix imatrix scribe weighed.gguf Q2_K");
  const std::string name = "blk.0.ffn_down.weight";
  const auto values = [&](const std::string& model) {
    return values_of(*LoadedModel(system_files(), path(model)).model().find(name));
  };
  const std::vector<float> importance = tensors.at(name + ".in_sum2").as<float>();
  EXPECT_LT(relative_error(values("scribe"), values("weighed.gguf"), importance),
            relative_error(values("scribe"), values("plain.gguf"), importance));
}

TEST_F(Evaluating, SaysWhenATextMissesExperts) {
  EXPECT_THAT(succeeds("krun imatrix -m scribe -f text -c 4 --chunks 1 -o imatrix").err,
              HasSubstr("no token reached"));
}

TEST_F(Evaluating, TheLeastMemoryThatItNamesIsEnough) {
  const std::string line = "krun imatrix -m scribe -f text -c 64 --chunks 2 -o imatrix";
  for (const std::string& words : {line, line + "2 --covariance"}) {
    succeeds(words + " --max-memory " + least_memory(words));
  }
}

TEST_F(Evaluating, AnInterruptedRunLeavesNothing) {
  std::string text;
  for (int i = 0; i < 100; ++i) text += kBundledText;
  write_file(path("text"), text);
  const std::vector<std::string> before = list_tree(path());
  Process process({"krun", "imatrix", "-m", "scribe", "-f", "text", "-o", "out"}, "cd " + path());
  for (int i = 0; i < 6000 && list_tree(path()) == before; ++i) usleep(10'000);
  process.send(SIGINT);
  EXPECT_EQ(process.wait().status, 130);
  EXPECT_EQ(list_tree(path()), before);
}

TEST_F(Evaluating, BenchCountsTheBytesThatATokenMultiplies) {
  succeeds("kconv quantize scribe f32.gguf F32");
  const Json report = succeeds("krun bench -m f32.gguf -p 0 -n 2 -r 1 --json").json();
  double bytes = 0;
  for (const auto& [name, tensor] : gguf_tensors(path("f32.gguf"))) {
    if (tensor.shape.size() == 1 || name == "token_embd.weight") continue;
    bytes += static_cast<double>(tensor.bytes.size()) * (name.ends_with("_exps.weight") ? 0.2 : 1);
  }
  EXPECT_NEAR(number(report["decode_bytes_per_s"]) / number(report["decode_tokens_per_s"]), bytes,
              100);
}

}  // namespace
}  // namespace kconv
