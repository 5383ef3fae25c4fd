// Command definitions, from which parsing, help, manual pages and completions all follow.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace kconv {

struct Argument {
  std::string names;       // "SRC" for a positional one, or "-t,--threads"
  std::string value_name;  // empty for a flag
  std::string help;
  // Gets the text, or "" for a flag. A usage error from it is given the argument's name.
  std::function<void(const std::string&)> take;
  bool is_required = false;
  bool is_repeatable = false;        // these are taken in the order in which they are given
  std::vector<std::string> choices;  // for a shell to offer; others may be valid too

  bool is_positional() const { return !names.starts_with('-'); }
  bool takes_path() const {
    return value_name == "PATH" || value_name == "PATHS" || value_name == "WORD";
  }
  std::vector<std::string> spellings() const;
};

inline Argument repeatable(Argument argument) {
  argument.is_repeatable = true;
  return argument;
}

inline Argument offering(std::vector<std::string> choices, Argument argument) {
  argument.choices = std::move(choices);
  return argument;
}

// Arguments refer to members of the command that declares them.
class Command {
 public:
  struct Description {
    std::string_view name;  // empty for what a program does without a subcommand
    std::string_view summary;
    std::string_view example;
  };

  explicit Command(Description description) : description_(description) {}
  Command(const Command&) = delete;
  Command& operator=(const Command&) = delete;
  virtual ~Command() = default;

  const Description& description() const { return description_; }
  const std::vector<Argument>& arguments() const { return arguments_; }
  // Returns the exit code.
  virtual int run() = 0;
  // What the program calls, so that a family of commands can put steps around that.
  virtual int start() { return run(); }

 protected:
  void add(Argument argument);
  void add_all(const std::vector<Argument>& arguments) {
    for (const Argument& argument : arguments) add(argument);
  }
  void add_flag(std::string names, std::string help, bool& value);
  void add_text(std::string names, std::string value_name, std::string help, std::string& value);
  // A path that is not empty.
  void add_path(std::string names, std::string help, std::string& value, bool is_required = true);
  // --variant, for with_variant().
  void add_variant(std::string& value);
  // May be given several times, or once with commas between the paths.
  void add_paths(std::string names, std::string help, std::vector<std::string>& values);
  // At most INT32_MAX.
  void add_count(std::string names, std::string help, size_t& value);
  void add_size(std::string name, std::string help, uint64_t& value);
  void add_threads(std::string names, size_t& value);
  // The places among arguments() of those that the user gave.
  const std::vector<size_t>& given() const { return given_; }

 private:
  Description description_;
  std::vector<Argument> arguments_;
  std::vector<size_t> given_;
};

}  // namespace kconv
