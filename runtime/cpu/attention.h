#pragma once

#include "runtime/cpu/workers.h"

namespace kconv {

// The contract is in backend.h.
void attend_on_cpu(Workers& workers, bool is_exact, const AttentionInputs& in, View out);

// The most memory that one worker takes for that.
uint64_t attention_working_bytes(size_t key_count, size_t key_width);

}  // namespace kconv
