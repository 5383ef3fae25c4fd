#include "tools/terminal/program.h"

#include <fmt/ranges.h>
#include <sys/resource.h>
#include <unistd.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <system_error>

#include "quant/error.h"
#include "quant/vector_target.h"
#include "tools/terminal/completions.h"
#include "tools/terminal/help.h"
#include "tools/terminal/manual.h"
#include "tools/terminal/output.h"

namespace kconv {
namespace {

class NoCommand final : public Command {
 public:
  explicit NoCommand(const Program& program) : Command({}), name_(program.name) {}

  int run() override { fail_usage("a command is required; see \"{} --help\"", name_); }

 private:
  std::string_view name_;
};

std::string version_of(const Program& program) {
  return fmt::format("{} {}\nvector target: {}\nCUDA: {}", program.name, KCONV_VERSION,
                     vector_target(), program.describe_cuda());
}

std::string description_of(const Program& program, const std::string& format) {
  if (format == "man") return manual_page(program, KCONV_VERSION);
  if (format == "bash") return bash_completions(program);
  if (format == "zsh") return zsh_completions(program);
  if (format == "fish") return fish_completions(program);
  fail_usage("--describe: \"{}\" is not a format; choose man, bash, zsh or fish", format);
}

void declare(CLI::App& app, const Command& command) {
  for (const Argument& argument : command.arguments()) {
    if (argument.value_name.empty()) {
      app.add_flag_callback(argument.names, [&] { argument.take(""); }, argument.help);
      continue;
    }
    const auto take = [&](const std::string& text) {
      try {
        argument.take(text);
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::kUsage) throw;
        fail_usage("{}: {}", argument.spellings().back(), error.what());
      }
    };
    const auto take_each = [take](const CLI::results_t& texts) {
      for (const std::string& text : texts) take(text);
      return true;
    };
    CLI::Option* option = app.add_option(argument.names, take_each, argument.help);
    if (argument.is_repeatable) option->take_all()->trigger_on_parse();
    option->type_name(argument.is_positional() ? "" : argument.value_name);
    // Those of the default command are checked after parsing, as they do not bind a subcommand.
    option->required(argument.is_required && !command.description().name.empty());
  }
}

[[noreturn]] void refuse_unknown(std::string_view word, const Commands& commands) {
  std::vector<std::string_view> names;
  for (const auto& command : std::span(commands).subspan(1)) {
    names.push_back(command->description().name);
  }
  fail_usage("\"{}\" is not a command; choose one of {}{}", word, fmt::join(names, ", "),
             commands.front()->arguments().empty() ? "" : ", or start with a flag such as -m");
}

int parse_and_run(const Program& program, int argc, const char* const* argv) {
  CLI::App app{std::string(program.summary), std::string(program.name)};
  const Commands commands = program.make_commands();
  const std::vector<Argument> standard = standard_arguments(*commands.front());
  app.set_help_flag(standard[0].names, standard[0].help);
  app.set_version_flag(standard[1].names, [&] { return version_of(program); }, standard[1].help);
  std::string format;
  const CLI::Option* describe = app.add_option(standard[2].names, format, standard[2].help)
                                    ->type_name(standard[2].value_name);
  for (const auto& command : commands) {
    const std::string name(command->description().name);
    declare(name.empty() ? app : *app.add_subcommand(name), *command);
  }
  const auto chosen = [&] {
    return app.get_subcommands().empty() ? "" : app.get_subcommands().front()->get_name();
  };
  const auto chosen_command = [&]() -> Command& {
    return **std::ranges::find_if(
        commands, [&](const auto& command) { return command->description().name == chosen(); });
  };
  try {
    app.require_subcommand(0, 1)->parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    print_result(help_text(program, commands, chosen_command(),
                           std::min<size_t>(terminal_columns(STDOUT_FILENO), 100)));
    return 0;
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    if (chosen().empty() && argc > 1 && argv[1][0] != '-') refuse_unknown(argv[1], commands);
    fail_usage("{}; see \"{}{}{} --help\"", error.what(), program.name, chosen().empty() ? "" : " ",
               chosen());
  }
  if (describe->count() != 0) {
    print_result(description_of(program, format));
    return 0;
  }

  for (const Argument& argument : commands.front()->arguments()) {
    const std::string name = argument.spellings().back();
    if (!chosen().empty() && app.count(name) != 0) {
      fail_usage("{}: comes before \"{}\"; put the command first", name, chosen());
    }
    if (chosen().empty() && argument.is_required && app.count(name) == 0) {
      fail_usage("{} is required; see \"{} --help\"", name, program.name);
    }
  }
  return chosen_command().start();
}

void prepare_process() {
  // A file size limit should fail the write, with a message, and not kill the process.
  std::signal(SIGXFSZ, SIG_IGN);
  // Every shard stays open.
  if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &files);
  }
}

bool is_failed_thread_start(const std::exception& error) {
  if (const auto* system = dynamic_cast<const std::system_error*>(&error)) {
    return system->code() == std::errc::resource_unavailable_try_again;
  }
  // oneTBB has no type for it.
  return std::string_view(error.what()).starts_with("pthread_");
}

// This allocates nothing, and only the first thread to run short speaks.
int report_shortage(const char* message) {
  static std::atomic_flag has_spoken;
  if (!has_spoken.test_and_set()) {
    std::fprintf(stderr, "%s: %s\n", program_invocation_short_name, message);
  }
  return static_cast<int>(ErrorKind::kResource);
}

// Prints a line for the exception in flight, and returns the exit code.
int report_exception() {
  try {
    throw;
  } catch (const Error& error) {
    print_diagnostic(error.what());
    return static_cast<int>(error.kind());
  } catch (const std::bad_alloc&) {
    return report_shortage(
        "out of memory; close other programs, or lower --max-memory or --ctx-size");
  } catch (const std::exception& error) {
    if (is_failed_thread_start(error)) {
      return report_shortage("cannot start a thread; lower --threads, or raise ulimit -v and -u");
    }
    print_diagnostic(fmt::format("internal error: {}; please report it", error.what()));
    return static_cast<int>(ErrorKind::kInternal);
  }
}

}  // namespace

Commands Program::make_commands() const {
  Commands commands;
  for (const CommandFactory make : factories) commands.push_back(make());
  if (!commands.front()->description().name.empty()) {
    commands.insert(commands.begin(), std::make_unique<NoCommand>(*this));
  }
  return commands;
}

std::vector<Argument> standard_arguments(const Command& command) {
  std::vector<Argument> arguments{
      {"-h,--help", "", "Show how to use it"},
      {"--version", "", "Show the version, the vector target in use and CUDA support"},
      offering({"man", "bash", "zsh", "fish"},
               {"--describe", "FORMAT",
                "Print the manual page (man), or completions for bash, zsh or fish"})};
  if (!command.description().name.empty()) arguments.resize(1);
  return arguments;
}

int run_program(const Program& program, int argc, const char* const* argv) {
  set_program_name(program.name);
  prepare_process();
  // A thread of oneTBB that fails to start the next has no caller to tell. Jobs survive this exit
  // as they do a kill.
  std::set_terminate([] {
    if (!std::current_exception()) std::abort();
    std::_Exit(report_exception());
  });
  try {
    return parse_and_run(program, argc, argv);
  } catch (...) {
    return report_exception();
  }
}

}  // namespace kconv
