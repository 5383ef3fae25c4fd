// perplexity, compare, imatrix and bench as users run them, on the bundled model.
#include <fmt/ranges.h>
#include <unistd.h>

#include <bit>
#include <csignal>
#include <numeric>
#include <set>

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
  EXPECT_EQ(report["verdict"].text(), "passed");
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

TEST_F(Evaluating, PassesNothingWithoutALimit) {
  const Json report = compare("scribe", " --json").json();
  EXPECT_EQ(report["verdict"].text(), "no_limit");
  EXPECT_THAT(compare("scribe").out, HasSubstr("there is no limit"));
}

TEST_F(Evaluating, NamesExactlyTheExpertsWhoseRuinItWouldMiss) {
  const std::string line = "krun compare -c 8 --chunks 1 --base scribe --max-kl 0 -m ";
  const Json report = succeeds(line + "scribe --json").json();
  EXPECT_EQ(report["verdict"].text(), "partly_judged");
  EXPECT_EQ(report["expert_count"].count(), 20);
  EXPECT_THAT(
      succeeds(line + "scribe").out,
      HasSubstr(fmt::format("unjudged experts   {} of 20", report["unjudged_experts"].text())));

  // In the last layer, an expert moves the scores if and only if a scored position chose it.
  const Json& last = report["unjudged"].items().back();
  ASSERT_EQ(last["layer"].count(), 2);
  std::set<uint64_t> ruined;
  for (const Json& expert : last["experts"].items()) {
    ruined.insert(expert.count().value_or(UINT64_MAX));
  }
  const auto status_when_ruined = [&] {
    write_variant([&](GgufMetadata&, RawTensors& tensors) {
      std::string& bytes = tensors.at("blk.2.ffn_down_exps.weight").bytes;
      for (const uint64_t expert : ruined) {
        std::fill_n(&bytes[expert * bytes.size() / 10], bytes.size() / 10, 0);
      }
    });
    return typed(line + "variant.gguf").status;
  };
  EXPECT_EQ(status_when_ruined(), 0);
  uint64_t judged = 0;
  while (ruined.contains(judged)) ++judged;
  ruined = {judged};
  EXPECT_EQ(status_when_ruined(), 1);
}

TEST_F(Evaluating, GateFailsOnOtherEndTokens) {
  succeeds("krun perplexity -m scribe -c 4 --chunks 1 --save-base saved");
  write_variant(
      [](GgufMetadata& keys, RawTensors&) { keys.set_u32("tokenizer.ggml.eos_token_id", 1900); });
  for (const char* base : {"scribe", "saved"}) {
    const Outcome outcome =
        typed(fmt::format("krun compare -c 4 --chunks 1 -m variant.gguf --base {}", base));
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.err, HasSubstr("variant.gguf: its EOS token is 1900"));
  }
  write_variant(
      [](GgufMetadata& keys, RawTensors&) { keys.set_u32("tokenizer.ggml.eot_token_id", 1900); });
  EXPECT_EQ(typed("krun compare -c 4 --chunks 1 -m variant.gguf --base scribe").status, 1);
  EXPECT_EQ(typed("krun compare -m variant.gguf --base saved").status, 1);
  EXPECT_THAT(succeeds("krun compare -c 4 --chunks 1 -m variant.gguf --base native.gguf").err,
              HasSubstr("its replies end at"));
}

TEST_F(Evaluating, GateFailsOnAnEosAfterEveryPrompt) {
  write_variant(
      [](GgufMetadata& keys, RawTensors&) { keys.set_bool("tokenizer.ggml.add_eos_token", true); });
  const std::string line = "krun compare -c 4 --chunks 1 -m ";
  const Outcome outcome = typed(line + "scribe --base variant.gguf --save-base saved");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("adds no EOS"));
  EXPECT_EQ(typed(line + "scribe --base saved").status, 1);
  succeeds(line + "variant.gguf --base saved");
}

TEST_F(Evaluating, GateFailsOnAFileThatLacksAnEndToken) {
  succeeds("kconv quantize scribe native.gguf");
  const uint64_t eos = gguf_keys(path("native.gguf")).count("tokenizer.ggml.eos_token_id");
  write_file(path("scribe/generation_config.json"),
             fmt::format(R"({{"eos_token_id": [{}, 1900]}})", eos));
  const Outcome outcome = typed("krun compare -c 4 --chunks 1 -m native.gguf --base scribe");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("its replies end at"));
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

TEST_F(Evaluating, GateFailsOnAChatMarkerThatIsCutIntoPieces) {
  for (const std::string_view marker : {"<|im_middle|>", "[BOS]"}) {
    write_variant([&](GgufMetadata& keys, RawTensors&) {
      const std::vector<std::string_view> tokens = keys.strings("tokenizer.ggml.tokens");
      std::vector<int32_t> types = keys.i32s("tokenizer.ggml.token_type");
      types.at(std::ranges::find(tokens, marker) - tokens.begin()) = kNormalToken;
      keys.set_i32s("tokenizer.ggml.token_type", types);
    });
    EXPECT_THAT(compare("variant.gguf").err,
                HasSubstr("variant.gguf: its vocabulary is not that of"));
  }
}

TEST_F(Evaluating, GateNamesAnotherBosThatOnlyTheTemplateUses) {
  write_file(path("scribe/chat_template.jinja"), "{{ bos_token }}");
  succeeds("kconv quantize scribe other.gguf --override-kv tokenizer.ggml.bos_token_id=int:11");
  EXPECT_THAT(compare("other.gguf").err, HasSubstr("in its chat template"));
}

TEST_F(Evaluating, GateNamesOtherTokenRules) {
  write_variant([](GgufMetadata& keys, RawTensors&) {
    keys.set_i32s("tokenizer.ggml.suppress_tokens", std::vector<int32_t>{7});
  });
  EXPECT_THAT(compare("variant.gguf").err, HasSubstr("in its token rules"));
}

TEST_F(Evaluating, GateNamesAnotherChatTemplate) {
  write_variant([](GgufMetadata& keys, RawTensors&) {
    keys.set_string("tokenizer.chat_template", "{{ messages }}");
  });
  for (const std::string base : {"scribe --save-base saved -c 8", "saved"}) {
    const Json report =
        succeeds("krun compare --json --chunks 1 -m variant.gguf --base " + base).json();
    ASSERT_EQ(report["unjudged_settings"].items().size(), 1);
    EXPECT_EQ(report["unjudged_settings"].items().front().text(), "chat template");
  }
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
  keys.set_u32("base.eos_token", keys.count("base.eos_token") ^ 1);
  write_gguf(path("flipped"), keys, gguf_tensors(path("saved")));
  keys.remove_if([](std::string_view key) { return key == "base.keys_hash"; });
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
           {"compare --base flipped", 3, "flipped: is damaged"},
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

TEST_F(Evaluating, AStoppedImatrixGoesOnToTheSameBytes) {
  const std::vector<std::string> words{
      "krun",     "imatrix", "-m",           "scribe",         "-f", "text", "-c", "32",
      "--chunks", "16",      "--covariance", "--probe-chunks", "0",  "-o",   "out"};
  const auto start = [&] { return Process(words, "cd " + path()); };
  ASSERT_EQ(start().wait().status, 0);
  const Hashes unbroken = hash_tree(path());
  const std::string progress = path(".kconv-tmp-out.progress");
  const auto has_commit = [&] {
    const std::string records =
        exists(progress) ? read_file(progress).substr(0, 2 * kStreamAlignment) : "";
    return records.find_first_not_of('\0') != std::string::npos;
  };
  for (const int signal : {SIGKILL, SIGINT}) {
    remove_path(path("out"));
    Process process = start();
    for (int i = 0; i < 60'000 && !has_commit() && !exists(path("out")); ++i) usleep(1000);
    process.send(signal);
    process.wait();
    if (!exists(path("out"))) {
      EXPECT_THAT(start().wait().err, HasSubstr("going on from a stopped run"));
    } else if (hash_tree(path()) != unbroken) {
      // The signal came between the output's appearance and the removal of the temporaries.
      succeeds(fmt::format("{} --force", fmt::join(words, " ")));
    }
    EXPECT_EQ(hash_tree(path()), unbroken);
  }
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
