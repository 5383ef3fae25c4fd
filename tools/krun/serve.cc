#include "convert/models/labels.h"
#include "formats/io/path.h"
#include "quant/error.h"
#include "runtime/server/server.h"
#include "tools/krun/checksum_guard.h"
#include "tools/krun/commands.h"
#include "tools/krun/generation_arguments.h"
#include "tools/krun/model_command.h"
#include "tools/terminal/output.h"
#include "tools/terminal/signals.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

class Serve final : public ModelCommand {
 public:
  Serve()
      : ModelCommand({"serve", "Answer OpenAI's API over HTTP, one request at a time",
                      "serve -m k2.gguf --port 8080 -c 8192"}) {
    add({"--host", "ADDRESS", "Where to listen (default: 127.0.0.1, for this machine only)",
         [this](const std::string& text) {
           if (text.empty()) fail_usage("is empty; give an address, such as 127.0.0.1");
           options_.host = text;
         }});
    add({"--port", "N", "The port; 0 for any free one (default: 8080)",
         [this](const std::string& text) {
           options_.port = static_cast<int>(parse_count(text, UINT16_MAX));
         }});
    add_text("-a,--alias", "NAME", "The model's name in answers (default: its file's or folder's)",
             options_.model_name);
    add({"-c,--ctx-size", "N", "Room for a request's prompt and reply (default: 4096)",
         [this](const std::string& text) { context_ = parse_count(text, INT32_MAX); }});
    add_all(chat_arguments(chat_options_));
    add_all(sampling_arguments(options_.sampling, options_.seed));
    add_speed_options();
    add_device_options();
  }

  int run() override {
    const std::unique_ptr<Backend> backend = open_backend();
    const LoadedModel loaded = open_model();
    const ChecksumGuard guard(loaded);
    const Tokenizer tokenizer(loaded.vocabulary(), loaded.origin());
    std::optional<Chat> chat;
    try {
      chat.emplace(tokenizer, chat_options_);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kInput) throw;
      print_notes({error.what(), "only /v1/completions will answer"});
    }
    Sequence sequence(loaded, *backend, context_ != 0 ? context_ : kDefaultContext);
    if (sequence.context() < context_) {
      print_notes(
          {fmt::format("the context is {} tokens, which is all that the model was trained for",
                       sequence.context())});
    }

    if (options_.model_name.empty()) options_.model_name = name_of(tokenizer.origin());
    options_.log = print_diagnostic;
    options_.on_listening = [&](const std::string& url) {
      if (!is_json()) return print_result(fmt::format("Listening on {}\n", url));
      JsonWriter document = begin_document("serve", 1);
      document.member("url", url).member("model", options_.model_name);
      print_document(document.member("context", sequence.context()));
    };
    serve(sequence, tokenizer, chat ? &*chat : nullptr, options_, *catch_stop_signals());
    print_statistics(loaded);
    return 0;
  }

 private:
  // A checkpoint's origin is its config.
  static std::string name_of(const std::string& origin) {
    if (file_name(origin) != kConfigName) return file_name(origin);
    const std::string name = model_name_of(parent_path(origin));
    return name.empty() ? "model" : name;
  }

  ServerOptions options_;
  ChatOptions chat_options_;
  size_t context_ = 0;
};

}  // namespace

std::unique_ptr<Command> serve_command() { return std::make_unique<Serve>(); }

}  // namespace kconv
