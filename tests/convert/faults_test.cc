// Seeded schedules of faults, for every way of writing. See docs/reliability.md.
#include <cstdlib>

#include "convert/consumption.h"
#include "convert/first_split.h"
#include "convert/reuse.h"
#include "convert/stages/compress.h"
#include "convert/stages/resident.h"
#include "convert/stages/split.h"
#include "formats/io/path.h"
#include "tests/support/downloads.h"
#include "tests/support/faulty_files.h"
#include "tests/support/ggufs.h"
#include "tests/support/stores.h"
#include "verify/verify.h"

namespace kconv {
namespace {

using Tree = std::map<std::string, std::string>;
using Fault = FaultyFiles::Fault;

// Inputs are under the first, and outputs under the second.
constexpr const char* kIn = "/kconv-faults/in";
constexpr const char* kOut = "/kconv-faults/out";
std::string in(const char* name) { return join_path(kIn, name); }
std::string out(const char* name) { return join_path(kOut, name); }

struct Scenario {
  const char* name;
  const char* fixture;  // goes to in("model")
  const char* artifact;
  void (*run)(FileSystem& files, const JobOptions& job);
  void (*prepare)(FaultyFiles& files) = nullptr;
  bool consumes = false;
  bool is_in_place = false;  // old and new stand side by side, or a file is between the two
};

std::ostream& operator<<(std::ostream& stream, const Scenario& scenario) {
  return stream << scenario.name;
}

QuantizeOptions in_splits(const char* mix, uint64_t tensors = 20) {
  return {.types = {&mix_named(mix)}, .splits = {.most_tensors = tensors, .starts_empty = true}};
}

JobOptions forced(JobOptions job) {
  job.force = true;
  return job;
}

void dequant_in_shards(FileSystem& files, const JobOptions& job) {
  dequant(in("model"), out("a"), {.max_shard_bytes = kMiB}, job, files);
}
void make_input_gguf(FaultyFiles& files) {
  quantize(in("model"), in("g.gguf"), in_splits("native"), {}, files);
}
void make_old_splits(FaultyFiles& files) {
  quantize(in("model"), out("a.gguf"), in_splits("Q8_0"), {}, files);
}
constexpr const char* kFirstSplit = "-00001-of-00004.gguf";

void record_download(FaultyFiles& files) {
  for (const auto& [name, bytes] : files.contents(in("model"))) {
    files.put(fmt::format("{}/.cache/huggingface/download/{}.metadata", in("model"), name),
              fmt::format("{}\n{}\n1\n", kCommit, sha256(bytes_of(bytes))));
  }
}

// Of the tiny K3, with other bytes in every expert.
void make_old_store(FaultyFiles& files) {
  const std::string shard = in("model/model-00002-of-000003.safetensors");
  const std::string bytes = read_whole(files, shard);
  std::string other = bytes;
  for (size_t at = bytes.size() - 100000; at < bytes.size(); at += 256) other[at] ^= 1;
  files.put(shard, other);
  extract(in("model"), out("a"), {}, {}, files);
  files.put(shard, bytes);
}

void consume(
    FileSystem& files, JobOptions job, const std::string& artifact,
    const std::function<void(FileSystem&, const std::function<void(const Plan&)>&)>& plan) {
  ConsumableFiles source(files, remains_folder_for(files, artifact, ""));
  plan(source, [&](const Plan& made) {
    const Consumption consumption(files, source, made);
    job.consumption = &consumption;
    run_job(files, made, job);
  });
}

void in_parts(FileSystem& files, JobOptions job, void (*run)(FileSystem&, const JobOptions&)) {
  for (uint32_t number = 1; number <= 3 && !is_unfinished(files, out("a.kconv")); ++number) {
    job.part = {number, 3};
    run(files, job);
  }
  job.part.reset();
  run(files, job);
}

void extract_store(FileSystem& files, const JobOptions& job) {
  extract(in("model"), out("a"), {}, job, files);
}

void replace_store(FileSystem& files, const JobOptions& job) { extract_store(files, forced(job)); }

const std::vector<Scenario>& scenarios() {
  static const std::vector<Scenario> all{
      {"Dequant", "kimi-k3", "a", dequant_in_shards},
      {"DequantTransposed", "encodings/awq-gemm", "a", dequant_in_shards},
      {"Quantize", "kimi-k2", "a.gguf",
       [](FileSystem& files, const JobOptions& job) {
         quantize(in("model"), out("a.gguf"), {}, job, files);
       }},
      {"ReplaceSplits", "kimi-k2", "a.gguf",
       [](FileSystem& files, const JobOptions& job) {
         quantize(in("model"), out("a.gguf"), in_splits("native", 19), forced(job), files);
       },
       make_old_splits},
      {"Compress", "kimi-k2", "a",
       [](FileSystem& files, const JobOptions& job) {
         const Checkpoint source(files, in("model"));
         run_job(files, plan_compress(Weights(source), out("a"), {{4, 32}}), job);
       }},
      {"Reuse", "kimi-k2", "a.gguf",
       [](FileSystem& files, const JobOptions& job) {
         const Checkpoint source(files, in("model"));
         Plan plan = plan_quantize(Weights(source), out("a.gguf"), in_splits("Q4_0"));
         add_reuse(files, in("g.gguf"), plan);
         run_job(files, plan, job);
       },
       make_input_gguf},
      {"Split", "kimi-k2", "a.gguf",
       [](FileSystem& files, const JobOptions& job) {
         run_job(files,
                 plan_split(read_gguf(files, in("g") + kFirstSplit), out("a.gguf"),
                            {.most_tensors = 9}),
                 job);
       },
       make_input_gguf},
      {"Merge", "kimi-k2", "a.gguf",
       [](FileSystem& files, const JobOptions& job) {
         run_job(files, plan_merge(read_gguf(files, in("g") + kFirstSplit), out("a.gguf")), job);
       },
       make_input_gguf},
      {"Edit", "kimi-k2", "a.gguf",
       [](FileSystem& files, const JobOptions&) {
         EditOptions options;
         options.edits.set("general.name=str:Another");
         edit_first_split(files, out("a") + kFirstSplit, options);
       },
       make_old_splits},
      {"Extract", "kimi-k3", "a", extract_store},
      {"ExtractADownload", "kimi-k3", "a", extract_store, record_download},
      {"ExtractToTwoHomes", "kimi-k3", "a",
       [](FileSystem& files, const JobOptions& job) {
         extract(in("model"), out("a"), {.placement = {{out("x/one"), out("y/two")}}}, job, files);
       }},
      {"ExtractResident", "kimi-k3", "a",
       [](FileSystem& files, const JobOptions& job) {
         const Checkpoint checkpoint(files, in("model"));
         const StoreSource source(checkpoint);
         run_jobs(files,
                  std::array{plan_meta(source, out("meta")), plan_resident(source, out("a"))}, job);
       }},
      {"Spine", "kimi-k3", "a.gguf",
       [](FileSystem& files, const JobOptions& job) {
         const Checkpoint checkpoint(files, in("model"));
         run_job(files, plan_spine(StoreSource(checkpoint), out("a.gguf"), {out("a/experts")}),
                 job);
       },
       [](FaultyFiles& files) { extract_store(files, {}); }},
      {"ReplaceStore", "kimi-k3", "a", replace_store, make_old_store},
      {"ReplaceInPlace", "kimi-k3", "a",
       [](FileSystem& files, const JobOptions& job) {
         extract(in("model"), out("a"), {.placement = {.replaced_folders = {out("a/experts")}}},
                 job, files);
       },
       make_old_store, false, true},
      {"Parts", "kimi-k3", "a",
       [](FileSystem& files, const JobOptions& job) { in_parts(files, job, dequant_in_shards); }},
      {"PartsThatReplace", "kimi-k3", "a",
       [](FileSystem& files, const JobOptions& job) { in_parts(files, job, replace_store); },
       make_old_store},
      {"ConsumeForAStore", "kimi-k3", "a",
       [](FileSystem& files, const JobOptions& job) {
         consume(files, job, out("a"), [&](FileSystem& source, const auto& fill) {
           const Checkpoint checkpoint(source, in("model"));
           fill(plan_store(files, StoreSource(checkpoint), out("a"), {}));
         });
       },
       nullptr, true},
      {"ConsumeForAGguf", "kimi-k2", "a.gguf",
       [](FileSystem& files, const JobOptions& job) {
         consume(files, job, out("a.gguf"), [&](FileSystem& source, const auto& fill) {
           const Checkpoint checkpoint(source, in("model"));
           fill(plan_quantize(Weights(checkpoint), out("a.gguf"), in_splits("Q4_0")));
         });
       },
       nullptr, true},
      {"ConsumeSplits", "kimi-k2", "a.gguf",
       [](FileSystem& files, const JobOptions& job) {
         consume(files, job, out("a.gguf"), [&](FileSystem& source, const auto& fill) {
           fill(plan_merge(read_gguf(source, in("g") + kFirstSplit), out("a.gguf")));
         });
       },
       make_input_gguf, true},
      {"Repair", "kimi-k3", "a",
       [](FileSystem& files, const JobOptions&) {
         verify_artifact(files, out("a"), {.source = in("model"), .repairs = true});
       },
       [](FaultyFiles& files) {
         extract_store(files, {});
         files.put(out("a/spine.gguf"),
                   read_whole(files, out("a/spine.gguf")).replace(9, 200000, 200000, 'x'));
         files.put(out("a/experts/L1-E0.bin"),
                   read_whole(files, out("a/experts/L1-E0.bin")).substr(0, 1500));
         files.remove(out("a/experts/L2-E1.bin"));
         files.sync_directory(out("a/experts"));
       },
       false, true},
  };
  return all;
}

bool is_record(const std::string& name) { return name.find(".kconv") != std::string::npos; }

Tree without_records(Tree tree) {
  std::erase_if(tree, [](const auto& entry) { return is_record(entry.first); });
  return tree;
}

bool is_entry(const std::string& name) {
  return name.ends_with("index.json") || name.ends_with("spine.gguf") ||
         (name.find("-00001-of-") != std::string::npos && name.ends_with(".gguf"));
}

class Faults : public testing::TestWithParam<Scenario> {
 protected:
  void SetUp() override {
    FaultyFiles files(0);
    const std::string fixture = data_path(GetParam().fixture);
    for (const std::string& name : list_tree(fixture)) {
      if (name.find('/') == std::string::npos) {
        files.put(in("model/") + name, read_file(fixture + "/" + name));
      }
    }
    files.make_directories(kOut);
    if (GetParam().prepare != nullptr) GetParam().prepare(files);
    inputs_ = files.contents(kIn);
    before_ = files.contents(kOut);
    old_ = without_records(before_);
    FaultyFiles unbroken(0);
    restore(unbroken);
    const uint64_t start = unbroken.operation_count();
    GetParam().run(unbroken, job_);
    operations_ = unbroken.operation_count() - start;
    new_ = without_records(unbroken.contents(kOut));
    last_inputs_ = unbroken.contents(kIn);
    ASSERT_TRUE(new_ != old_);
    ASSERT_EQ(last_inputs_.size() < inputs_.size(), GetParam().consumes);
  }

  void restore(FaultyFiles& files) const {
    for (const auto& [name, bytes] : inputs_) files.put(join_path(kIn, name), bytes);
    for (const auto& [name, bytes] : before_) files.put(join_path(kOut, name), bytes);
  }

  static bool has(const Tree& tree, const std::string& name, const std::string& bytes) {
    return tree.contains(name) && tree.at(name) == bytes;
  }

  void expect_harmless(const FaultyFiles& files, bool trusts_disk) const {
    const Tree inputs = files.contents(kIn);
    for (const auto& [name, bytes] : inputs_) {
      EXPECT_TRUE(has(inputs, name, bytes) ||
                  (!inputs.contains(name) && !last_inputs_.contains(name)))
          << name;
    }
    if (!trusts_disk) return;
    const Tree found = without_records(files.contents(kOut));
    const auto holds = [&](const Tree& set) {
      return std::ranges::all_of(
          set, [&](const auto& file) { return has(found, file.first, file.second); });
    };
    for (const auto& [name, bytes] : found) {
      const bool is_being_repaired =
          GetParam().name == std::string("Repair") && name.ends_with("spine.gguf");
      EXPECT_TRUE(has(old_, name, bytes) || has(new_, name, bytes) || is_being_repaired)
          << name << " is unfinished";
      if (!is_entry(name) || GetParam().is_in_place || name.starts_with("meta/")) continue;
      EXPECT_TRUE((has(old_, name, bytes) && holds(old_)) || holds(new_))
          << name << " opens a mixture";
    }
    // Nothing old goes until all that is new is whole, under one name or another.
    if (GetParam().is_in_place || holds(old_)) return;
    const Tree all = files.contents(kOut);
    for (const auto& [name, bytes] : new_) {
      EXPECT_NE(std::ranges::count(all, bytes, &Tree::value_type::second), 0) << name;
    }
  }

  void run_schedule(uint32_t seed) const {
    FaultyFiles files(seed);
    restore(files);
    std::mt19937 random(seed);
    bool trusts_disk = true;
    for (uint32_t faults = 1 + random() % 3; faults > 0; --faults) {
      const auto fault = static_cast<Fault>(1 + random() % (GetParam().consumes ? 4 : 3));
      trusts_disk = trusts_disk && fault != Fault::kBadWrite;
      // Half of them come near the end, where the most different things happen.
      const uint64_t span = random() % 2 == 0 ? operations_ : std::min<uint64_t>(operations_, 30);
      const uint64_t at = operations_ - 1 - random() % span;
      files.arm(fault, random() % 4 == 0 ? random() % (at + 1) / 4 : at);
      try {
        GetParam().run(files, job_);
      } catch (const Error& error) {
        ASSERT_EQ(error.kind(), ErrorKind::kResource) << error.what();
      }
      files.arm(Fault::kNone, 0);
      if (random() % 2 == 0) files.lose_power();
      expect_harmless(files, trusts_disk);
    }
    // The read that shows a bad write may be still to come.
    for (int tries = trusts_disk ? 0 : 3; tries > 0; --tries) {
      try {
        GetParam().run(files, job_);
      } catch (const Error& error) {
        ASSERT_THAT(error.what(), HasSubstr("does not hold what was written"));
      }
    }
    GetParam().run(files, job_);
    files.lose_power();
    expect_finished(files);
  }

  void expect_finished(FaultyFiles& files) const {
    const Tree all = files.contents(kOut);
    EXPECT_TRUE(without_records(all) == new_);
    EXPECT_TRUE(files.contents(kIn) == last_inputs_);
    for (const auto& [name, bytes] : all) {
      EXPECT_TRUE(bytes.empty() || !name.ends_with(".journal")) << name;
    }
    for (const Problem& problem :
         verify_artifact(files, out(GetParam().artifact), {.checksums = true}).problems) {
      ADD_FAILURE() << problem.message;
    }
  }

 private:
  const JobOptions job_{.commit_interval = {}, .most_batch_pieces = 7};
  Tree inputs_;
  Tree last_inputs_;  // what an unbroken run leaves of them
  Tree before_;
  Tree old_;
  Tree new_;
  uint64_t operations_ = 0;
};

TEST_P(Faults, AreHarmlessAndARerunGivesTheSameBytes) {
  const char* wanted = std::getenv("KCONV_FAULT_SCHEDULES");
  const uint32_t count = wanted != nullptr ? std::stoul(wanted) : 3;
  for (uint32_t seed = 1; seed <= count && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    run_schedule(1000 * std::string_view(GetParam().name).size() + seed);
  }
}

INSTANTIATE_TEST_SUITE_P(Every, Faults, testing::ValuesIn(scenarios()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace kconv
