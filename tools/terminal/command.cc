#include "tools/terminal/command.h"

#include <sys/resource.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <csignal>

#include "formats/io/file_system.h"
#include "quant/error.h"
#include "tools/terminal/output.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

std::atomic<bool> stop_requested = false;

void declare(CLI::App& app, const Command& command, std::string_view program) {
  app.footer(fmt::format("Example:\n  {} {}", program, command.description().example));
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
        fail_usage("{}: {}", argument.names.substr(argument.names.rfind(',') + 1), error.what());
      }
    };
    const auto take_each = [take](const CLI::results_t& texts) {
      for (const std::string& text : texts) take(text);
      return true;
    };
    CLI::Option* option = app.add_option(argument.names, take_each, argument.help);
    if (argument.is_repeatable) option->take_all()->trigger_on_parse();
    option->type_name(argument.names.starts_with('-') ? argument.value_name : "");
    // Those of the default command are checked after parsing, as they do not bind a subcommand.
    option->required(argument.is_required && !command.description().name.empty());
  }
}

int parse_and_run(CLI::App& app, std::span<const CommandFactory> factories, int argc,
                  const char* const* argv) {
  std::vector<std::unique_ptr<Command>> commands;
  for (const CommandFactory make : factories) {
    const Command& command = *commands.emplace_back(make());
    const auto& [name, summary, example] = command.description();
    declare(name.empty() ? app : *app.add_subcommand(std::string(name), std::string(summary)),
            command, app.get_name());
  }
  try {
    app.require_subcommand(0, 1)->parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    const std::vector<CLI::App*> chosen = app.get_subcommands();
    fail_usage("{}; see \"{}{} --help\"", error.what(), app.get_name(),
               chosen.empty() ? "" : " " + chosen.front()->get_name());
  }

  const std::string chosen =
      app.get_subcommands().empty() ? "" : app.get_subcommands().front()->get_name();
  for (const auto& command : commands) {
    if (!command->description().name.empty()) continue;
    for (const Argument& argument : command->arguments()) {
      const std::string name = argument.names.substr(argument.names.rfind(',') + 1);
      if (!chosen.empty() && app.count(name) != 0) {
        fail_usage("{}: comes before \"{}\"; put the command first", name, chosen);
      }
      if (chosen.empty() && argument.is_required && app.count(name) == 0) {
        fail_usage("{} is required; see \"{} --help\"", name, app.get_name());
      }
    }
  }
  for (const auto& command : commands) {
    if (command->description().name == chosen) return command->run();
  }
  fail_usage("a command is required; see \"{} --help\"", app.get_name());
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

}  // namespace

void Command::add(Argument argument) {
  argument.take = [this, place = arguments_.size(),
                   take = std::move(argument.take)](const std::string& text) {
    given_.push_back(place);
    take(text);
  };
  arguments_.push_back(std::move(argument));
}

void Command::add_flag(std::string names, std::string help, bool& value) {
  add({std::move(names), "", std::move(help), [&value](const std::string&) { value = true; }});
}

void Command::add_text(std::string names, std::string value_name, std::string help,
                       std::string& value) {
  add({std::move(names), std::move(value_name), std::move(help),
       [&value](const std::string& text) { value = text; }});
}

void Command::add_path(std::string names, std::string help, std::string& value, bool is_required) {
  const auto take = [&value](const std::string& text) {
    if (text.empty()) fail_usage("is empty; give a path");
    value = text;
  };
  add({std::move(names), "PATH", std::move(help), take, is_required});
}

void Command::add_variant(std::string& value) {
  add_text("--variant", "NAME", "Read a checkpoint's model.NAME.safetensors, such as fp16 or int8",
           value);
}

void Command::add_paths(std::string names, std::string help, std::vector<std::string>& values) {
  const auto take = [&values](const std::string& text) {
    const bool is_one = text.find(',') == std::string::npos || system_files().status(text);
    if (text.find_first_not_of(',') == std::string::npos) fail_usage("is empty; give a path");
    for (size_t at = 0, end = 0; at < text.size(); at = end + 1) {
      end = is_one ? text.size() : std::min(text.find(',', at), text.size());
      if (end != at) values.push_back(text.substr(at, end - at));
    }
  };
  add({std::move(names), "PATHS", std::move(help), take, false, true});
}

void Command::add_count(std::string names, std::string help, size_t& value) {
  add({std::move(names), "N", std::move(help),
       [&value](const std::string& text) { value = parse_count(text, INT32_MAX); }});
}

void Command::add_size(std::string name, std::string help, uint64_t& value) {
  add({std::move(name), "SIZE", std::move(help),
       [&value](const std::string& text) { value = parse_size(text); }});
}

void Command::add_threads(std::string names, size_t& value) {
  add({std::move(names), "N", "Threads that compute (default: one for each core)",
       [&value](const std::string& text) { value = parse_threads(text); }});
}

int run_program(std::string_view name, std::string_view summary,
                std::span<const CommandFactory> factories, int argc, const char* const* argv) {
  set_program_name(name);
  prepare_process();
  try {
    CLI::App app{std::string(summary), std::string(name)};
    app.set_version_flag("--version", fmt::format("{} {}", name, KCONV_VERSION));
    return parse_and_run(app, factories, argc, argv);
  } catch (const Error& error) {
    print_diagnostic(error.what());
    return static_cast<int>(error.kind());
  } catch (const std::bad_alloc&) {
    print_diagnostic("out of memory; close other programs, or lower --max-memory or --ctx-size");
    return static_cast<int>(ErrorKind::kResource);
  } catch (const std::exception& error) {
    print_diagnostic(fmt::format("internal error: {}; please report it", error.what()));
    return static_cast<int>(ErrorKind::kInternal);
  }
}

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
