#pragma once

#include <optional>

#include "runtime/cuda/device_choice.h"
#include "runtime/loaded_model.h"
#include "tools/terminal/command.h"

namespace kconv {

// A command that takes a model, and perhaps a text and a device to run on.
class ModelCommand : public Command {
 protected:
  explicit ModelCommand(Description description);
  void add_text_options(std::string_view about = "The text; special tokens in it are recognised");
  void add_device_options();
  // For commands that generate: by default they trade some exactness for speed.
  void add_speed_options();

  LoadedModel open_model() const;
  // For a store, how its experts were served: a line on stderr, and a member of the open object.
  static void print_statistics(const LoadedModel& loaded);
  static void add_statistics(JsonWriter& document, const LoadedModel& loaded);
  std::unique_ptr<Backend> open_backend() const;
  // Whether -p or -f was given.
  bool has_text() const;
  // All of it, with every character as it is.
  std::optional<std::string> read_text() const;
  const std::optional<std::string>& prompt() const { return prompt_; }
  bool is_json() const { return is_json_; }
  // Empty unless the text comes from a file.
  const std::string& text_path() const { return file_; }
  StoreOptions& store_options() { return store_; }
  BackendOptions& backend_options() { return backend_; }

 private:
  std::string model_;
  std::string variant_;
  std::optional<std::string> prompt_;
  std::string file_;
  DeviceKind device_ = DeviceKind::kAuto;
  GpuOptions gpu_;
  StoreOptions store_;
  BackendOptions backend_;
  bool is_json_ = false;
};

}  // namespace kconv
