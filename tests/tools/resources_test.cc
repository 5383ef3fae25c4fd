// Limits that the system sets on a process.
#include "convert/cpu_quota.h"
#include "tests/support/commands.h"

namespace kconv {
namespace {

using Resources = CommandTest<>;

TEST_F(Resources, TheCpuQuotaIsTheLowestOfAGroupAndItsParentsRoundedUp) {
  EXPECT_EQ(cpu_quota(path()), std::nullopt);
  write_file(path("proc/self/cgroup"), "0::/jobs/one\n");
  write_file(path("sys/fs/cgroup/jobs/one/cpu.max"), "max 100000\n");
  EXPECT_EQ(cpu_quota(path()), std::nullopt);
  write_file(path("sys/fs/cgroup/jobs/one/cpu.max"), "800000 100000\n");
  EXPECT_EQ(cpu_quota(path()), 8);
  write_file(path("sys/fs/cgroup/jobs/cpu.max"), "250000 100000\n");
  EXPECT_EQ(cpu_quota(path()), 3);
  write_file(path("sys/fs/cgroup/cpu.max"), "50000 100000\n");
  EXPECT_EQ(cpu_quota(path()), 1);
}

TEST_F(Resources, TheCpuQuotaOfVersion1IsFoundInsideAContainer) {
  write_file(path("proc/self/cgroup"), "5:cpuset:/other\n4:cpu,cpuacct:/docker/3f\n");
  write_file(path("sys/fs/cgroup/cpu/cpu.cfs_period_us"), "100000\n");
  write_file(path("sys/fs/cgroup/cpu/cpu.cfs_quota_us"), "-1\n");
  EXPECT_EQ(cpu_quota(path()), std::nullopt);
  write_file(path("sys/fs/cgroup/cpu/cpu.cfs_quota_us"), "200000\n");
  EXPECT_EQ(cpu_quota(path()), 2);
}

TEST_F(Resources, AnAddressSpaceLimitGivesTheRightResultOrOneLine) {
  if (kIsSanitized) GTEST_SKIP() << "a sanitizer reserves terabytes of addresses";
  const std::string model = data_path("kimi-k2");
  for (const std::vector<std::string>& command : std::vector<std::vector<std::string>>{
           {"kconv", "dequant", model, "out/bf16"},
           {"kconv", "quantize", model, "out/q.gguf", "--type", "Q4_K_M", "--pure"},
           {"kconv", "extract", "--src", model, "--out-experts", "out/experts"},
           {"krun", "logits", "-m", model, "--tokens", "1,2,3", "-o", "out/logits"}}) {
    const auto run_within = [&](const std::string& kibibytes) {
      // A hang spins, and so meets the limit on time.
      return Process(command,
                     fmt::format("cd {}; rm -rf out; mkdir out; ulimit -t 20; ulimit -v {}", path(),
                                 kibibytes))
          .wait();
    };
    const auto results = [&] {
      Hashes hashes = hash_tree(path("out"));
      std::erase_if(hashes, [](const auto& entry) { return entry.first.ends_with(".kconv"); });
      return hashes;
    };
    ASSERT_EQ(run_within("unlimited").status, 0);
    const Hashes expected = results();
    for (int mebibytes = 64; mebibytes <= 300; mebibytes += 6) {
      const Outcome outcome = run_within(std::to_string(mebibytes * 1024));
      if (outcome.status == 0) {
        EXPECT_EQ(results(), expected) << command[1] << " in " << mebibytes;
      } else {
        EXPECT_EQ(outcome.status, 4) << command[1] << " in " << mebibytes << ": " << outcome.err;
        EXPECT_THAT(outcome.err, testing::ContainsRegex("[^\n]*; [^\n]*\n$"));
      }
    }
  }
}

}  // namespace
}  // namespace kconv
