#include "tests/support/process.h"

#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <regex>
#include <utility>

#include "tests/support/files.h"

namespace kconv {
namespace {

std::string contents(int descriptor) {
  return read_file(fmt::format("/proc/self/fd/{}", descriptor));
}

// Whether a command logs any depends on how fast the machine is.
std::string without_progress(const std::string& log) {
  return std::regex_replace(log, std::regex(R"((kconv|krun): [a-z ]+ \d+% \d.* of .*\n)"), "");
}

}  // namespace

Process::Process(std::vector<std::string> command, const std::string& prelude)
    : out_(::memfd_create("out", MFD_CLOEXEC)), err_(::memfd_create("err", MFD_CLOEXEC)) {
  command.front() =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename(command.front());
  // Only the tests in tests/cuda are to depend on what GPU the machine has.
  command.insert(
      command.begin(),
      {"/bin/sh", "-c", "export CUDA_VISIBLE_DEVICES=-1; " + prelude + R"(; exec "$0" "$@")"});
  std::vector<char*> words(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) words[i] = command[i].data();
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, out_, STDOUT_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, err_, STDERR_FILENO);
  require(::posix_spawn(&id_, words.front(), &actions, nullptr, words.data(), environ) == 0);
  ::posix_spawn_file_actions_destroy(&actions);
}

Process::~Process() {
  if (id_ != 0) {
    send(SIGKILL);
    ::waitpid(id_, nullptr, 0);
  }
  ::close(out_);
  ::close(err_);
}

void Process::send(int signal) const { ::kill(id_, signal); }

Outcome Process::wait_for(std::string_view text) const {
  for (;; ::usleep(2000)) {
    siginfo_t ended{};
    ::waitid(P_PID, id_, &ended, WEXITED | WNOHANG | WNOWAIT);
    Outcome so_far{0, contents(out_), contents(err_)};
    if (ended.si_pid != 0 || (so_far.out + so_far.err).find(text) != std::string::npos) {
      return so_far;
    }
  }
}

Outcome Process::wait() {
  int status = 0;
  ::waitpid(std::exchange(id_, 0), &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), contents(out_),
          without_progress(contents(err_))};
}

}  // namespace kconv
