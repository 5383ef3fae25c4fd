#include "tools/krun/model_command.h"

#include <fstream>
#include <sstream>

#include "quant/error.h"
#include "runtime/cpu/cpu_backend.h"

namespace kconv {

ModelCommand::ModelCommand(Description description) : Command(description) {
  add_path("-m,--model", "A checkpoint, a cached repository's id, or a GGUF", model_);
  add_flag("--json", "Print one JSON document", is_json_);
}

void ModelCommand::add_text_options() {
  add({"-p,--prompt", "TEXT", "The text; special tokens in it are recognised",
       [this](const std::string& text) { prompt_ = text; }});
  add_text("-f,--file", "PATH", "A UTF-8 file with the text", file_);
}

void ModelCommand::add_device_options() {
  add_threads("-t,--threads", threads_);
  add({"--device", "NAME", "auto, cpu or cuda (default: auto)", [this](const std::string& text) {
         if (text != "auto" && text != "cpu" && text != "cuda") {
           fail_usage("\"{}\" is not a device; choose auto, cpu or cuda", text);
         }
         device_ = text;
       }});
}

std::unique_ptr<Backend> ModelCommand::open_backend() const {
  if (device_ == "cuda") fail_resource("--device: this krun has no CUDA backend; use --device cpu");
  return make_cpu_backend(threads_);
}

// A stream, since the text may well come through a pipe.
std::optional<std::string> ModelCommand::read_text() const {
  if (file_.empty()) return prompt_;
  if (prompt_) fail_usage("--file: cannot be used with --prompt; give one of them");
  std::ifstream in(file_, std::ios::binary);
  if (!in || system_files().status(file_).value_or(FileStatus{}).is_directory) {
    fail_input("{}: is not a file that can be read; check the path", file_);
  }
  std::ostringstream contents;
  contents << in.rdbuf();
  std::string text = std::move(contents).str();
  if (!is_utf8(text)) fail_input("{}: is not UTF-8 text; convert it with iconv", file_);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

}  // namespace kconv
