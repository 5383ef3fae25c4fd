#pragma once

#include "runtime/models/loader.h"
#include "runtime/models/network.h"

namespace kconv {

// Each is defined beside its network.
std::unique_ptr<Network> make_gpt2(Loader& loader);
std::unique_ptr<Network> make_llama(Loader& loader);
std::unique_ptr<Network> make_qwen2(Loader& loader);
std::unique_ptr<Network> make_qwen3(Loader& loader);
std::unique_ptr<Network> make_deepseek2(Loader& loader);
std::unique_ptr<Network> make_kimi_k3(Loader& loader);

}  // namespace kconv
