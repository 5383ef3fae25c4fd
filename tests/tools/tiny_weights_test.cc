// Matrices whose weights are all too small for F16 scales.
#include "tests/support/commands.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

class TinyWeights : public CommandTest<> {
 protected:
  void write_model(const std::string& name, float deviation) {
    edit_tensors(copy_of("kimi-k2", name), [&](RawTensors& tensors) {
      RawTensor& head = tensors.at("lm_head.weight");
      head = float_tensor(kBF16, head.shape, gaussian(element_count(head.shape), 1, deviation));
    });
  }
};

TEST_F(TinyWeights, KeepTheirSource) {
  write_model("m", 1e-8F);
  for (const char* command :
       {"quantize m a.gguf --type Q8_0", "dequant m out --dtype f16", "extract m s"}) {
    EXPECT_THAT(
        succeeds(fmt::format("kconv {} --consume-source", command)).err,
        AllOf(HasSubstr("\"lm_head.weight\" has weights too small"), HasSubstr("will keep")));
  }
  EXPECT_THAT(succeeds("kconv quantize m b.gguf --type BF16").err, Not(HasSubstr("too small")));
}

TEST_F(TinyWeights, AreNotZerosToVerify) {
  write_model("m", 1e-5F);
  write_model("erased", 0);
  for (const std::string name : {"m", "erased"}) {
    succeeds(fmt::format("kconv quantize {0} {0}.gguf --type Q8_0", name));
    remove_path(path(name + ".gguf.kconv"));
  }
  succeeds("kconv verify m.gguf --source m");
  EXPECT_THAT(typed("kconv verify erased.gguf --source m").out, HasSubstr("has zeros where"));
}

TEST_F(TinyWeights, CountAmongExpertsOnlyIfMostHaveThem) {
  for (const int count : {1, 3}) {
    RawTensors tensors;
    for (int i = 0; i < 4; ++i) {
      tensors[fmt::format("mlp.experts.{}.up_proj.weight", 3 - i)] =
          float_tensor(kBF16, {2, 32}, gaussian(64, 1, i < count ? 1e-8F : 1));
    }
    write_tensors(path("m/model.safetensors"), tensors);
    EXPECT_EQ(succeeds("kconv dequant m out --dtype f16 --force").err.find("too small") !=
                  std::string::npos,
              count == 3);
  }
}

TEST_F(TinyWeights, ReplaceNoGoodStore) {
  write_model("m", 1e-8F);
  succeeds("kconv extract " + data_path("kimi-k2") + " s");
  const std::string spine = read_file(path("s/spine.gguf"));
  for (const std::string store : {"s ", ""}) {
    EXPECT_EQ(typed("kconv extract m " + store + "--replace-in s/experts").status, 3);
  }
  EXPECT_TRUE(read_file(path("s/spine.gguf")) == spine);
  succeeds("kconv verify s --checksums");
}

}  // namespace
}  // namespace kconv
