// What another job has left at an output does not keep packed weights from being repacked.
#include "formats/gguf.h"
#include "tests/support/commands.h"
#include "tests/support/tensors.h"

namespace kconv {
namespace {

using OtherJob = CommandTest<ScratchTest>;

std::string_view shared_expert_type(const std::string& spine) {
  const GgufModel model = read_gguf(system_files(), spine);
  return std::ranges::find(model.tensors, "blk.1.ffn_up_shexp.weight", &GgufTensor::name)
      ->codec->name;
}

TEST_F(OtherJob, ThatIsUnfinishedDoesNotDecideAForcedVariant) {
  const std::string source = copy_of("kimi-k2");
  const std::vector<std::string> stopped{"kconv",  "quantize", source,   path("out"),
                                         "--type", "int8-g64", "--force"};
  ASSERT_EQ(Process(stopped, "ulimit -f 1000").wait().status, 4);
  succeeds("kconv quantize " + source + " out --type int4-g32 --force");
  const std::string codes = "model.layers.1.mlp.experts.0.up_proj.weight_packed";
  EXPECT_TRUE(read_tensors(path("out")).at(codes) == read_tensors(source).at(codes));
}

TEST_F(OtherJob, WhoseFilesAreGoneDoesNotDecideASpine) {
  const std::string source = copy_of("kimi-k2");
  const std::string extract = "kconv extract " + source + " store";
  const std::string spine = "kconv spine --primary-experts e --out a.gguf --src " + source;
  succeeds(extract);
  succeeds(spine);
  remove_path(path("store"));
  remove_path(path("a.gguf"));
  pack_shared_expert(source);
  succeeds(extract);
  succeeds(spine);
  EXPECT_EQ(shared_expert_type(path("store/spine.gguf")), "Q4_0");
  EXPECT_EQ(shared_expert_type(path("a.gguf")), "Q4_0");
}

TEST_F(OtherJob, ThatIsReplacedInPlaceDoesNotDecideASpine) {
  const std::string source = copy_of("kimi-k2");
  succeeds("kconv extract " + source + " store");
  pack_shared_expert(source);
  succeeds("kconv extract " + source + " store --replace-in store/experts");
  EXPECT_EQ(shared_expert_type(path("store/spine.gguf")), "Q4_0");
}

}  // namespace
}  // namespace kconv
