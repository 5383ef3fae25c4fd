// NVIDIA ModelOpt's NVFP4. Its config_groups only imitate compressed-tensors', and are not read.
#include "convert/sources/encoding.h"
#include "formats/letter_case.h"

namespace kconv {
namespace {

void claim_model_opt(const ModelConfig& outer, Claims& claims) {
  const ModelConfig settings = outer.has("quantization") ? outer.section("quantization") : outer;
  if (lower_case(settings.text("quant_algo", "")) != "nvfp4") {
    refuse_setting(settings, "quant_algo");
  }
  const uint64_t group = settings.size("group_size", 16);
  for (const StoredTensor& codes : claims.checkpoint.tensors()) {
    if (codes.name.ends_with("pre_quant_scale")) {
      refuse_tensor(codes, "scales a module's input, which is not supported");
    }
    if (!codes.name.ends_with(".weight") || !has_dtype(codes, "U8")) continue;
    expect_matrix(codes, "U8");
    Coding coding{{codes.shape[0], 2 * codes.shape[1]}, CodeKind::kE2M1WithOneZero, {&codes, 4}};
    coding.scales = &claims.get(codes, codes.name + "_scale");
    coding.block_columns = group;
    coding.factor = &claims.get(codes, codes.name + "_scale_2");
    expect_tensor(*coding.scales, "F8_E4M3", {codes.shape[0], divide_up(coding.shape[1], group)});
    expect_scalar(*coding.factor, "float");
    claims.add(codes.name, codes, std::move(coding));
  }
}

}  // namespace

const SourceEncoding kModelOpt{"modelopt", "hf_quant_config.json", claim_model_opt};

}  // namespace kconv
