// The fixture of the tests that check a source while it is converted.
#pragma once

#include "formats/io/read_only_file.h"
#include "tests/support/commands.h"
#include "tests/support/downloads.h"
#include "tests/support/jobs.h"
#include "tests/support/tensors.h"
#include "tests/support/watched_files.h"

namespace kconv {

// Counts the bytes that are read in bulk from the files that it opens.
class CountingFiles final : public ForwardingFiles {
 public:
  CountingFiles() : ForwardingFiles(system_files()) {}

  std::unique_ptr<File> open(const std::string& path, Access access) override {
    return std::make_unique<Counted>(real().open(path, access), streamed_bytes);
  }

  std::atomic<uint64_t> streamed_bytes = 0;

 private:
  class Counted final : public ReadOnlyFile {
   public:
    Counted(std::unique_ptr<File> real, std::atomic<uint64_t>& count)
        : real_(std::move(real)), count_(count) {}
    FileStatus status() const override { return real_->status(); }
    Bytes map() const override { return real_->map(); }
    void read(uint64_t offset, MutableBytes into) const override { real_->read(offset, into); }
    void stream_in(uint64_t offset, MutableBytes into) const override {
      count_ += into.size();
      real_->stream_in(offset, into);
    }

   private:
    std::unique_ptr<File> real_;
    std::atomic<uint64_t>& count_;
  };
};

class Downloaded : public CommandTest<> {
 protected:
  static constexpr const char* kShard = "model-00003-of-000003.safetensors";

  Downloaded() { write_download_records(copy_of("kimi-k2", "k2")); }

  void damage(std::string_view bytes = "damage", const std::string& folder = "k2") const {
    patch_tensor(path(folder), "model.layers.2.mlp.experts.3.up_proj.weight_packed", bytes);
  }
  void fetch_again() const {
    write_file(path("k2/") + kShard, read_file(data_path("kimi-k2/") + kShard));
  }

  void expect_named(const std::string& command, const std::string& name = kShard) const {
    const Outcome outcome = typed("kconv " + command);
    EXPECT_EQ(outcome.status, 3) << command;
    EXPECT_THAT(outcome.err, AllOf(HasSubstr("does not have the hash that it was published with"),
                                   testing::ContainsRegex("run hf download [^ ]+ " + name)))
        << command;
  }

  // Takes one piece at a time, so that the order of the reads matters.
  static uint64_t bytes_read(const std::string& source,
                             const std::function<Plan(const Checkpoint&)>& plan_from) {
    CountingFiles files;
    const Checkpoint checkpoint(files, source);
    run_job(system_files(), plan_from(checkpoint), {.max_buffer_bytes = 0, .most_batch_pieces = 1});
    return files.streamed_bytes;
  }
};

}  // namespace kconv
