#pragma once

#include "convert/graph/leaves.h"
#include "convert/models/architecture.h"

namespace kconv {

// A GGUF of any architecture as it stands, without the keys that describe its files. A spine is
// refused, since it lacks its experts. `source` must outlive the result.
Model model_of(const GgufModel& source, Checks checks);

// Gives it the tensors that build_model() would: each times its scale, and with attn_qkv and
// ffn_gate_up_exps cut into their parts where the checkpoint has those apart.
void normalize_tensors(Model& model);

}  // namespace kconv
