#include "runtime/eval/calibration.h"

#include "convert/recipes/roles.h"
#include "quant/error.h"
#include "runtime/eval/covariance_sums.h"
#include "runtime/eval/observation.h"
#include "runtime/eval/probes.h"

namespace kconv {
namespace {

// The sums of squares of every weight's inputs.
class SquareSums {
 public:
  explicit SquareSums(DraftSums& draft) : draft_(draft) {}

  // Makes an entry for the weight. False if it has one.
  bool list(const WeightInputs& in) {
    if (!places_.emplace(in.name, entries_.size()).second) return false;
    const std::string name(in.name);
    entries_.push_back(
        {name, in.is_expert, std::vector<uint64_t>(in.is_expert ? in.matrix_count : 1)});
    const auto [sums, counts] =
        imatrix_tensors(name, in.matrix_count, in.values.width, in.is_expert);
    tensors_.push_back({draft_.declare(sums, name), draft_.declare(counts, name)});
    return true;
  }

  void add(Backend& backend, const WeightInputs& in) {
    const auto found = places_.find(in.name);
    if (found == places_.end()) return;
    const size_t place = found->second;
    backend.add_squares(
        in.values, draft_.sums(tensors_[place].sums)
                       .subspan(in.matrix * in.values.width, in.values.heads * in.values.width));
    entries_[place].tokens[in.matrix] += in.values.tokens;
  }

  std::vector<CalibrationEntry> write_counts() {
    for (size_t place = 0; place < entries_.size(); ++place) {
      std::ranges::copy(entries_[place].tokens, draft_.sums(tensors_[place].counts).begin());
    }
    return std::move(entries_);
  }

 private:
  struct Places {
    size_t sums, counts;
  };

  DraftSums& draft_;
  std::map<std::string, size_t, std::less<>> places_;
  std::vector<CalibrationEntry> entries_;
  std::vector<Places> tensors_;  // of each entry
};

bool may_be_quantized(const Model& model, const WeightInputs& in) {
  if (in.is_expert) return true;  // a store's are not among the model's tensors
  const NamedTensor named{std::string(in.name), model.find(in.name)};
  return named.tensor != nullptr && !stays_f32(named) &&
         is_quantizable(named, model.metadata.string("general.architecture"));
}

class Calibrator {
 public:
  Calibrator(const Engine& engine, const Chunks& chunks, const CalibrationOutput& output)
      : engine_(engine), chunks_(chunks), output_(output), squares_(draft_) {
    if (output.has_covariances) covariances_.emplace(engine.backend(), draft_, output.threads);
  }

  Calibration run(const EvaluationOptions& options, FileSystem& files) {
    MemoryPlan plan(chunks_);
    {
      const Observation listing(engine_.backend(), [&](const WeightInputs& in) { list(in); });
      plan.measure(engine_, output_.has_head);
    }
    Calibration result;
    GgufMetadata metadata = imatrix_metadata(output_.dataset, chunks_.count(), chunks_.length);
    if (covariances_) result.covariances = covariances_->declare(metadata);
    const Chunks probed = chunks_for_probes(chunks_, probed_names_.size(), output_.probed_chunks);
    const size_t sensitivities =
        probed.tokens.empty() ? 0 : draft_.declare(list_sensitivities(probed_names_, metadata), "");

    // The allocator may still hold one layer's when the next one's are made.
    plan.add_fixed(2 * draft_.largest_layer_bytes());
    if (covariances_) plan.add_fixed(CovarianceSums::working_bytes());
    if (!probed.tokens.empty()) plan.add_probes(engine_);
    const size_t batch_chunks = plan.chunks_per_batch(options.memory);
    const size_t copies = plan.most_chunks(options.memory) * chunks_.length / probed.length;
    draft_.create_file(files, output_.path, metadata);

    gather(batch_chunks, options.supervision);
    result.batches = divide_up(chunks_.count(), batch_chunks);
    result.entries = squares_.write_counts();
    if (covariances_) covariances_->write_counts();
    draft_.put_away(engine_.origin());
    if (!probed.tokens.empty()) {
      try {
        const std::vector<float> found =
            probe(engine_, probed, probed_names_, copies, options.supervision);
        std::ranges::copy(found, draft_.sums(sensitivities).begin());
      } catch (const Error& error) {
        // The rest may have taken days. An older file may be the better one, though.
        if (files.status(output_.path)) throw;
        draft_.publish();
        throw Error(error.kind(), fmt::format("{}; {} has all but the sensitivities", error.what(),
                                              output_.path));
      }
      result.probes = probed_names_.size();
      result.probed_tokens = probed.tokens.size();
    }
    draft_.put_away(engine_.origin());
    draft_.publish();
    return result;
  }

 private:
  void list(const WeightInputs& in) {
    const bool is_new = in.name.ends_with(".weight") && squares_.list(in);
    const bool is_quantized = may_be_quantized(engine_.loaded().model(), in);
    if (covariances_) covariances_->list(in, is_quantized);
    if (is_new && is_quantized && in.outputs.tokens != 0) probed_names_.emplace_back(in.name);
  }

  void gather(size_t batch_chunks, const Supervision& supervision) {
    const Observation adding(engine_.backend(), [&](const WeightInputs& in) {
      squares_.add(engine_.backend(), in);
      if (covariances_) covariances_->add(in);
    });
    TokenProgress progress(supervision, "calibrating", chunks_.tokens.size());
    const Network& network = engine_.network();
    for_each_slice(
        chunks_.count(),
        [&](size_t first_chunk, size_t count) {
          const Activations states = pass_chunks(
              engine_, chunks_, first_chunk, count,
              [&](size_t, View) { draft_.put_away(engine_.origin()); }, progress);
          for_each_slice(
              output_.has_head ? states.tokens : 0,
              [&](size_t first, size_t rows) {
                network.logits(states.rows(first, rows));
                progress.advance(0);
              },
              std::min(logit_rows(network.vocabulary_size()), chunks_.length));
          draft_.put_away(engine_.origin());
        },
        batch_chunks);
  }

  const Engine& engine_;
  const Chunks& chunks_;
  const CalibrationOutput& output_;
  DraftSums draft_;
  SquareSums squares_;
  std::optional<CovarianceSums> covariances_;
  std::vector<std::string> probed_names_{std::string(kLookUpName)};
};

}  // namespace

Calibration calibrate(const Engine& engine, const Chunks& chunks, const EvaluationOptions& options,
                      FileSystem& files, const CalibrationOutput& output) {
  return Calibrator(engine, chunks, output).run(options, files);
}

}  // namespace kconv
