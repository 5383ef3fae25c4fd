// Checkpoints hold a few single numbers that are infinite on purpose.
#include <cmath>

#include "tests/support/commands.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

class InfiniteBounds : public CommandTest<ScratchTest> {
 protected:
  static constexpr const char* kMask = "gpt_neox.layers.0.attention.masked_bias";
  static constexpr const char* kBound = "layers.0.ffw_layer_1.input_max";

  static RawTensor scalar(float value) { return float_tensor(kF32, {}, {&value, 1}); }

  void save(const std::string& name, RawTensors tensors) const {
    tensors["m.weight"] = noise_tensor({4, 32});
    write_tensors(path(name + ".safetensors"), tensors);
  }
};

// PyTorch's half() makes -1e9 infinite too.
TEST_F(InfiniteBounds, AreKeptAndVerified) {
  save("a", {{kMask, scalar(-1e9F)}, {kBound, scalar(INFINITY)}});
  succeeds("kconv dequant a.safetensors half --dtype f16");
  succeeds("kconv dequant half again");
  const RawTensors result = read_tensors(path("again"));
  EXPECT_THAT(result.at(kMask).as<uint16_t>(), ElementsAre(0xFC00));
  EXPECT_THAT(result.at(kBound).as<uint16_t>(), ElementsAre(0x7C00));
  succeeds("kconv verify half --source a.safetensors");
  write_tensors(path("theirs.safetensors"), result);
  succeeds("kconv verify theirs.safetensors --source a.safetensors");
  save("b", {{kMask, scalar(-1e9F)}, {kBound, scalar(6)}});
  EXPECT_EQ(typed("kconv verify theirs.safetensors --source b.safetensors").status, 1);
}

TEST_F(InfiniteBounds, ExcuseNoNanAndNoOtherTensor) {
  save("nan", {{kBound, scalar(NAN)}});
  EXPECT_EQ(typed("kconv dequant nan.safetensors a").status, 3);
  save("other", {{"logit_scale", scalar(INFINITY)}});
  EXPECT_EQ(typed("kconv dequant other.safetensors b").status, 3);
}

// transformers drops these as it loads a model, and does not save them again.
TEST_F(InfiniteBounds, MasksAndPositionsMayBeLeftOut) {
  save("old", {{kMask, scalar(-1e9F)},
               {"h.0.attn.causal_mask", {"BOOL", {1, 1}, "\x01"}},
               {"embeddings.position_ids", {"I64", {1, 1}, std::string(8, '\0')}}});
  save("new", {});
  succeeds("kconv verify new.safetensors --source old.safetensors");
}

}  // namespace
}  // namespace kconv
