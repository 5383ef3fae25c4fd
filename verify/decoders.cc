#include "verify/decoders.h"

#include <set>

#include "formats/limits.h"

namespace kconv {
namespace {

void add_decoding_steps(const Json& step, std::set<std::string>& kinds) {
  for (const Json& inner : step["decoders"].items()) add_decoding_steps(inner, kinds);
  const std::string& kind = step["type"].text();
  // Versions of transformers differ in which of two steps restores spaces, and in these others.
  if (kind.empty() || kind == "Sequence" || kind == "Fuse" || kind == "Strip") return;
  kinds.insert(kind == "Metaspace" ? "Replace" : kind);
}

std::set<std::string> decoding_steps(const InputFile& input) {
  std::set<std::string> kinds;
  Json::parse_members(read_within(kJsonFileLimit, *input.file, input.path), input.path, "",
                      [&](std::string_view key, const Json& value) {
                        if (key == "decoder") add_decoding_steps(value, kinds);
                      });
  return kinds;
}

}  // namespace

void compare_decoders(const Checkpoint& checkpoint, const Checkpoint& source, Verdict& verdict) {
  const InputFile* found = checkpoint.companion("tokenizer.json");
  const InputFile* expected = source.companion("tokenizer.json");
  if (found == nullptr || expected == nullptr) return;
  const std::set<std::string> wanted = decoding_steps(*expected);
  if (wanted.empty() || decoding_steps(*found) == wanted) return;
  verdict.problems.push_back(key_problem(ProblemKind::kDiffers, found->path, "decoder",
                                         "does not turn tokens into text as the source's does"));
}

}  // namespace kconv
