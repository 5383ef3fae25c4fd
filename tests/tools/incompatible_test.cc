// Models that llama.cpp would get wrong. tests/peers/test_architectures.py shows that it does.
#include "tests/support/commands.h"
#include "tests/support/consuming.h"
#include "tests/support/decoders.h"

namespace kconv {
namespace {

class IncompatibleModel : public CommandTest<> {
 protected:
  IncompatibleModel() {
    write_decoder(path("qwen"), "Qwen3MoeForCausalLM");
    replace_in_file(path("qwen/config.json"), R"("norm_topk_prob": true)",
                    R"("norm_topk_prob": false)");
  }
};

TEST_F(IncompatibleModel, IsRefusedAsAGgufAndStillRunsAndUnpacks) {
  expect_refusal("kconv quantize qwen a.gguf", 3, R"(config.json: "norm_topk_prob" is false)");
  succeeds("krun -m qwen -p Hi -n 1");
  succeeds("kconv dequant qwen plain");
}

TEST_F(IncompatibleModel, IsWrittenOnRequestAndVerifiesWithOrWithoutItsManifest) {
  EXPECT_THAT(succeeds("kconv quantize qwen a.gguf --allow-incompatible").err,
              HasSubstr("only krun runs this file right"));
  succeeds("kconv verify a.gguf --source qwen");
  write_file(path("bare.gguf"), read_file(path("a.gguf")));
  succeeds("kconv verify bare.gguf --source qwen");
}

TEST_F(IncompatibleModel, KeepsItsSource) {
  succeeds("kconv quantize qwen a.gguf --allow-incompatible --consume-source");
  EXPECT_TRUE(system_files().status(path("qwen/model.safetensors")));
}

// As version 0.1.0 left it.
TEST_F(IncompatibleModel, IsNotRefusedOnceItsSourceIsGone) {
  consume(system_files(), path("qwen"), path("a.gguf"), [&](const Checkpoint& source) {
    Plan plan = plan_quantize(Weights(source), path("a.gguf"), {.allows_incompatible = true});
    plan.doubt.clear();
    return plan;
  });
  ASSERT_FALSE(system_files().status(path("qwen/model.safetensors")));
  succeeds("kconv quantize qwen a.gguf --consume-source");
}

}  // namespace
}  // namespace kconv
