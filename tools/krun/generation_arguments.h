// The options that generating and serving share.
#pragma once

#include "runtime/chat/chat.h"
#include "runtime/sampling.h"
#include "tools/terminal/command.h"

namespace kconv {

// The context where nothing else decides it.
inline constexpr size_t kDefaultContext = 4096;

// `seed` stays empty if it is to be random.
std::vector<Argument> sampling_arguments(SamplingOptions& options, std::optional<uint64_t>& seed);
std::vector<Argument> chat_arguments(ChatOptions& options);

}  // namespace kconv
