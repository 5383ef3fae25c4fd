#include "formats/resumable_draft.h"

#include "tests/support/faulty_files.h"
#include "tests/support/files.h"

namespace kconv {
namespace {

// Adds 1 to 4 to each of two sums, with a commit after each number. Gives the numbers that it found
// already added, and keeps `committed` up to date.
uint64_t add_up(FileSystem& files, uint64_t& committed, const Hash& job = {}) {
  const std::vector<GgufTensor> tensors{{"a", &kF32, {8}}, {"b", &kF32, {8}}, {"c", &kF32, {8}}};
  uint64_t step = 0;
  ResumableDraft draft(files, "/d/out", GgufMetadata(), tensors, job,
                       {writable_bytes(std::span(&step, 1))});
  const uint64_t found = step;
  while (step < 4) {
    std::vector<uint8_t> scratch(100 * step);
    if (step != 0) draft.read_scratch(0, scratch);
    EXPECT_THAT(scratch, testing::Each(step));
    ++step;
    for (const size_t tensor : {0, 1}) {
      std::vector<float> sums(8);
      draft.read(tensor, writable_bytes(std::span(sums)));
      for (float& sum : sums) sum += static_cast<float>(step);
      draft.write(tensor, writable_bytes(std::span(sums)));
    }
    scratch.assign(100 * step, static_cast<uint8_t>(step));
    draft.replace_scratch(scratch.size());
    draft.append_scratch(scratch);
    draft.commit();
    committed = step;
  }
  draft.publish();
  return found;
}

class StoppedDraft : public testing::Test {
 protected:
  StoppedDraft() {
    FaultyFiles files(0);
    make_folder(files);
    const uint64_t before = files.operation_count();
    add_up(files, committed_);
    operations_ = files.operation_count() - before;
    unbroken_ = files.contents("/d");
  }

  static void make_folder(FaultyFiles& files) {
    files.make_directories("/d");
    files.sync_directory("/");
  }

  void stop(FaultyFiles& files, FaultyFiles::Fault fault, uint64_t operations) {
    make_folder(files);
    committed_ = 0;
    files.arm(fault, operations);
    try {
      add_up(files, committed_);
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), ErrorKind::kResource);
    }
    files.arm(FaultyFiles::Fault::kNone, 0);
  }

  uint64_t committed_ = 0;
  uint64_t operations_ = 0;
  std::map<std::string, std::string> unbroken_;
};

TEST_F(StoppedDraft, KeepsEveryCommitThroughAnyFaultAndLossOfPower) {
  std::vector<float> sums(24);
  std::fill_n(sums.begin(), 16, 1 + 2 + 3 + 4);
  ASSERT_THAT(unbroken_, ElementsAre(testing::Pair("out", testing::EndsWith(std::string(text_of(
                                                              writable_bytes(std::span(sums))))))));
  using enum FaultyFiles::Fault;
  for (const FaultyFiles::Fault fault : {kKill, kError, kFullDisk}) {
    for (uint32_t seed = 0; seed < 3 * operations_; ++seed) {
      FaultyFiles files(seed);
      stop(files, fault, seed / 3);
      if (seed % 3 != 0) files.lose_power();
      remove_stale_progress(files, "/d/out");
      if (!files.status("/d/out")) {
        const uint64_t promised = committed_;
        EXPECT_GE(add_up(files, committed_), promised) << seed;
      }
      ASSERT_EQ(files.contents("/d"), unbroken_) << seed;
    }
  }
}

TEST_F(StoppedDraft, IsNotTakenUpByAnotherJobOrOnceDamaged) {
  for (const bool is_damaged : {false, true}) {
    FaultyFiles files(0);
    stop(files, FaultyFiles::Fault::kKill, operations_ * 2 / 3);
    ASSERT_GE(committed_, 2);
    for (auto [name, bytes] : files.contents("/d")) {
      const size_t start = name.ends_with(".progress") ? 2 * kStreamAlignment : bytes.size() - 96;
      if (is_damaged) files.put("/d/" + name, bytes.replace(start, 4, "harm"));
    }
    EXPECT_EQ(add_up(files, committed_, {.low = is_damaged ? 0U : 1U}), 0);
    EXPECT_EQ(files.contents("/d"), unbroken_);
  }
}

}  // namespace
}  // namespace kconv
