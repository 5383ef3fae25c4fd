#include "runtime/store/loaded_expert.h"

#include "convert/graph/packed.h"

namespace kconv {

LoadedExpert::LoadedExpert(const Spine& spine) : memory_(spine.geometry.file_bytes) {
  static constexpr std::array<std::string_view, 3> kRoles{"gate", "down", "up"};
  const ExpertPacking& packing = spine.keys.packing;
  const uint64_t weights = element_count(spine.gate_shape);
  for (size_t i = 0; i < kRoles.size(); ++i) {
    const uint64_t rows = spine.gate_shape[i % 2];
    const uint64_t columns = weights / rows;
    const Extent code_data{&origin_, i * spine.geometry.file_bytes / 3, weights / 2};
    const Extent scale_data{&origin_, code_data.end_bytes(), packing.scale_bytes(weights)};
    const StoredTensor& codes =
        planes_[2 * i] = {std::string(kRoles[i]), find_dtype("U8"), {rows, columns / 2}, code_data};
    const StoredTensor& scales = planes_[2 * i + 1] = {codes.name + " scales",
                                                       packing.scale_type,
                                                       {rows, columns / packing.group_weights},
                                                       scale_data};
    matrices_[i] =
        packing.is_mxfp4() ? packed_mxfp4(codes, scales) : packed_int4(codes, scales, nullptr);
  }
}

void LoadedExpert::assign(ExpertId id, std::string path) {
  id_ = id;
  origin_.path = std::move(path);
}

}  // namespace kconv
