#pragma once

#include <atomic>

namespace kconv {

// From now on SIGINT, SIGTERM and SIGHUP set the returned flag. A second one ends the process.
const std::atomic<bool>* catch_stop_signals();

}  // namespace kconv
