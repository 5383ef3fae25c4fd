#include "tests/fuzz/targets.h"
#include "tests/support/files.h"

namespace kconv {
namespace {

class FuzzCorpus : public ScratchTest {
 protected:
  template <class Visit>
  static void for_each_input(const Visit& visit) {
    for (const FuzzTarget& target : fuzz_targets()) {
      const std::string folder = data_path(fmt::format("../fuzz/corpus/{}/", target.name));
      const std::vector<std::string> names = list_tree(folder);
      EXPECT_THAT(names, Not(IsEmpty())) << folder;
      for (const std::string& name : names) {
        SCOPED_TRACE(folder + name);
        visit(target, name, read_file(folder + name));
      }
    }
  }
};

// A sound input that was refused would leave the fuzzer short of most of its reader.
TEST_F(FuzzCorpus, IsReadOrRefusedAsItsNamesSay) {
  for_each_input([&](const FuzzTarget& target, const std::string& name, const std::string& input) {
    const std::string refusal = target.run(input, path());
    EXPECT_EQ(!refusal.empty(), name.starts_with("bad-")) << refusal;
  });
}

TEST_F(FuzzCorpus, IsReadOrRefusedWhenCutOrChanged) {
  constexpr size_t kPlaces = 24;
  for_each_input([&](const FuzzTarget& target, const std::string&, const std::string& input) {
    for (size_t at = 0; at < input.size(); at += divide_up(input.size(), kPlaces)) {
      std::string changed = input;
      changed[at] = static_cast<char>(at % 2 == 0 ? changed[at] ^ 1 : 0xFF);
      EXPECT_NO_THROW(target.run(changed, path())) << "changed at " << at;
      EXPECT_NO_THROW(target.run(input.substr(0, at), path())) << "cut at " << at;
    }
  });
}

}  // namespace
}  // namespace kconv
