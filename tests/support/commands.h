#pragma once

#include <algorithm>

#include "tests/support/files.h"
#include "tests/support/process.h"

namespace kconv {

// Runs command lines in the scratch folder, with the words between spaces.
template <class Base = ScratchTest>
class CommandTest : public Base {
 protected:
  Outcome typed(std::string_view line) const {
    std::vector<std::string> words;
    for (size_t at = 0, end = 0; at < line.size(); at = end + 1) {
      end = std::min(line.find(' ', at), line.size());
      words.emplace_back(line.substr(at, end - at));
    }
    return Process(words, "cd " + this->path()).wait();
  }

  Outcome succeeds(std::string_view line) const {
    Outcome outcome = typed(line);
    EXPECT_EQ(outcome.status, 0) << line << ": " << outcome.err << outcome.out;
    return outcome;
  }

  // In one line with a remedy, and without changing any file.
  void expect_refusal(std::string_view line, int status, const std::string& text) const {
    const auto before = hash_tree(this->path());
    const Outcome outcome = typed(line);
    EXPECT_EQ(outcome.status, status) << line;
    EXPECT_THAT(outcome.err, AllOf(HasSubstr(text), testing::MatchesRegex("[^\n]*; [^\n]*\n")))
        << line;
    EXPECT_EQ(hash_tree(this->path()), before) << line;
  }
};

}  // namespace kconv
