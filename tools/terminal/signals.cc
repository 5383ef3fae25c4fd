#include "tools/terminal/signals.h"

#include <csignal>
#include <initializer_list>

namespace kconv {
namespace {

std::atomic<bool> stop_requested = false;

}  // namespace

const std::atomic<bool>* catch_stop_signals() {
  struct sigaction action{};
  action.sa_handler = [](int) { stop_requested = true; };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    // nohup ignores SIGHUP so that the job outlives its terminal.
    struct sigaction old{};
    ::sigaction(number, nullptr, &old);
    if (number != SIGHUP || old.sa_handler != SIG_IGN) ::sigaction(number, &action, nullptr);
  }
  return &stop_requested;
}

}  // namespace kconv
