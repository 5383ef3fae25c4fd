#include "quant/error.h"
#include "tools/krun/commands.h"
#include "tools/krun/model_command.h"

namespace kconv {
namespace {

class Serve final : public ModelCommand {
 public:
  Serve() : ModelCommand({"serve", "Answer OpenAI's API over HTTP", "serve -m k2.gguf"}) {}

  int run() override { fail_usage("serve: is not ready; use krun without a subcommand"); }
};

}  // namespace

std::unique_ptr<Command> serve_command() { return std::make_unique<Serve>(); }

}  // namespace kconv
