#include "quant/error.h"
#include "runtime/tokenizer/tokenizer.h"
#include "tools/krun/commands.h"
#include "tools/krun/model_command.h"
#include "tools/terminal/output.h"

namespace kconv {
namespace {

class Tokenize final : public ModelCommand {
 public:
  Tokenize()
      : ModelCommand({"tokenize", "Print a text's token ids, with no BOS added",
                      "tokenize -m k2.gguf -f prompt.txt --json"}) {
    add_text_options();
  }

  int run() override {
    const std::optional<std::string> text = read_text();
    if (!text) fail_usage("a text is required; give it with --file or --prompt");
    const LoadedModel loaded = open_model();
    const std::vector<Token> tokens = Tokenizer(loaded.vocabulary(), loaded.origin()).encode(*text);
    if (is_json()) {
      JsonWriter document = begin_document("tokenize", 1);
      print_document(document.member("ids", std::vector<uint64_t>(tokens.begin(), tokens.end())));
      return 0;
    }
    std::string line;
    for (const Token token : tokens) line += fmt::format("{}{}", line.empty() ? "" : ",", token);
    print_result(line + '\n');
    return 0;
  }
};

}  // namespace

std::unique_ptr<Command> tokenize_command() { return std::make_unique<Tokenize>(); }

}  // namespace kconv
