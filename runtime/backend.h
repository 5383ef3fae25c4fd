// What a device must provide to run a model. Forward passes are written once, against this.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <memory>
#include <span>

#include "convert/graph/tensor.h"
#include "runtime/token.h"
#include "runtime/view.h"

namespace kconv {

class ExpertCache;

// Long runs of tokens are worked on this many at a time, which bounds the memory that a step takes.
inline constexpr size_t kSliceTokens = 256;

// Calls `work(first, count)` for each slice in turn.
template <class Work>
void for_each_slice(size_t tokens, const Work& work, size_t most = kSliceTokens) {
  for (size_t first = 0; first < tokens; first += most) work(first, std::min(most, tokens - first));
}

// Owns the memory that it views. Its contents start out unspecified.
struct Activations : View {
  std::shared_ptr<void> memory;
};

// A weight tensor in whatever form its backend keeps it.
class DeviceWeight {
 public:
  virtual ~DeviceWeight() = default;
};
using WeightPtr = std::unique_ptr<const DeviceWeight>;

// The keys or the values of a sequence's tokens, in whatever form its backend keeps them.
class DeviceCache {
 public:
  virtual ~DeviceCache() = default;
};
using CachePtr = std::unique_ptr<DeviceCache>;
enum class CacheKind : uint8_t { kKeys, kValues };

// Each pair of values turns by its frequency times the position.
struct Rotation {
  WeightPtr frequencies;
  float magnitude = 1;
  bool pairs_halves = false;  // a pair is one value from each half, and not two neighbours
};

// Scores are sigmoids of the router's output, or its softmax. A token takes the best experts by
// score plus any bias, from the best groups, and weighs them by score alone. With a bias a group
// counts by its two best experts, and without by its best.
struct RoutedExperts {
  WeightPtr router;
  WeightPtr bias;  // may be null
  // The experts are either these, as [experts, outputs, inputs], or a layer of a store's.
  WeightPtr gate, up, down;
  ExpertCache* cache = nullptr;
  uint32_t layer = 0;
  std::array<std::string, 3> names;  // of gate, up and down, wherever they are
  size_t count = 0;
  size_t width = 0;  // of gate's and up's outputs
  Gating gating;
  size_t used = 0;
  size_t groups = 1;
  size_t used_groups = 1;
  bool normalizes = true;
  float scale = 1;
  bool is_softmax = false;
};

// The experts that some tokens chose, in whatever form the backend keeps them.
class Routing {
 public:
  using Visitor = std::function<void(uint32_t token, uint32_t expert)>;

  virtual ~Routing() = default;
  virtual void for_each_choice(const Visitor& visit) const = 0;
};

// Kimi Delta Attention (arXiv:2510.26692), with K3's bounded decay. All have the same heads.
struct DeltaInputs {
  View queries, keys, values;  // the first two are yet to be scaled to unit length
  // A key channel keeps exp(lowest_log_decay * sigmoid(-rate * decay)) of its state at each step.
  View decays;
  const DeviceWeight& rates;  // one for each head
  float lowest_log_decay;
  View strengths;  // one for each head; its sigmoid is how much of a value is written
};

// Sparse attention: a token sees only the `count` keys with the largest sum, over the heads, of
// weight * max(0, query . key). Ties go to the earlier key.
struct KeyChoice {
  View queries, weights, keys;
  size_t count;
};

// Causal. Runs of query heads share a key head.
struct AttentionInputs {
  View queries;
  size_t position;  // of the first query
  const DeviceCache& keys;
  const DeviceCache* values;  // if null, each value is the start of its key
  float scale;
  const KeyChoice* choice = nullptr;
  // Unless it is 0, a token sees only this many keys, ending with its own. Not with a choice.
  size_t window = 0;
};

// What a weight has just been multiplied by. Head h meets the weight's matrix `matrix + h`.
// Tokens are shown in the order of the text.
struct WeightInputs {
  std::string_view name;
  size_t matrix;
  size_t matrix_count;
  bool is_expert;
  View values;
  View outputs;  // which the observer may change; there are none after show_inputs()
};
using InputObserver = std::function<void(const WeightInputs&)>;

struct Fault {
  uint32_t place;
  bool overflows_cache;  // values were finite, but too large for a cache's type
};

struct BackendOptions {
  size_t threads = 0;  // 0 stands for every core
  // F32 throughout, and a token's results do not depend on the batch that it is in. Otherwise the
  // inputs of weights that are stored in blocks are rounded to 8 bits.
  bool is_exact = true;
  const Codec* key_type = &kF32;
  const Codec* value_type = &kF32;
  // Weights are read for each use, so that memory does not grow with the model. Those that are slow
  // to read are still kept, up to `kept_bytes` of them.
  bool is_streamed = false;
  uint64_t kept_bytes = 0;

  // A usage error if its blocks do not divide the width.
  const Codec& cache_codec(CacheKind kind, size_t width) const;
};

struct BackendUsage {
  uint64_t multiplied_bytes = 0;       // of weights, as they are stored
  uint64_t held_bytes = 0;             // of activations and caches
  uint64_t peak_bytes = 0;             // the most of those since the last call
  uint64_t working_bytes = 0;          // the most that operations take besides, as far as seen
  std::optional<uint64_t> room_bytes;  // for held_bytes, if they are in a device's own memory
};

// Operations take effect in the order called. It must outlive all that it makes. Not thread-safe.
class Backend {
 public:
  virtual ~Backend() = default;

  // The tensor's files must outlive the weight. The observer is not shown one without a name.
  virtual WeightPtr load(std::string name, TensorPtr tensor) = 0;
  virtual Activations allocate(size_t tokens, size_t width) = 0;
  // `from` has one head.
  virtual void download(View from, std::span<float> to) = 0;
  // `to` is all that allocate() gave.
  virtual void upload(std::span<const float> from, View to) = 0;
  virtual void copy(View from, View to) = 0;
  virtual void clear(View values) = 0;
  virtual CachePtr make_cache(CacheKind kind, size_t tokens, size_t heads, size_t width) = 0;
  virtual void remember(View from, size_t position, DeviceCache& cache) = 0;

  // "cpu" or "cuda".
  virtual std::string_view name() const = 0;
  // For people, as in "NVIDIA H100".
  virtual std::string hardware() const = 0;
  virtual BackendUsage usage() = 0;
  // Replaces the observer, which may be empty.
  virtual void observe(InputObserver observer) = 0;
  // Shows the observer the inputs of a weight that is applied in some other way than as a whole,
  // or, under a name that is no weight's, those that experts are about to share.
  virtual void show_inputs(std::string_view name, View in) = 0;
  // Adds the tokens' squares to `sums`, which are on the host and have each head's in turn.
  virtual void add_squares(View values, std::span<float> sums) = 0;
  // The two are apart so that a device need not wait after each check. The second gives the lowest
  // `place` at which values were not finite, and forgets it.
  virtual void check_finite(View values, uint32_t place) = 0;
  virtual std::optional<Fault> take_fault() = 0;

  virtual void look_up(const DeviceWeight& table, std::span<const Token> rows, View out) = 0;
  // A weight of three dimensions has a matrix for each head.
  virtual void multiply(const DeviceWeight& weight, View in, View out) = 0;
  virtual void add(View addend, View sum) = 0;
  virtual void add_bias(const DeviceWeight& bias, View sum) = 0;
  // Divides by the root mean square, after subtracting the mean if `centres`. May work in place.
  virtual void normalize(View in, const DeviceWeight& gain, float epsilon, bool centres,
                         View out) = 0;
  virtual void gelu(View values) = 0;
  // Leaves the result in `gate`.
  virtual void apply_gating(const Gating& gating, View gate, View up) = 0;
  // values *= sigmoid(gate)
  virtual void scale_by_sigmoid(View gate, View values) = 0;
  // Averages each token's heads, by the softmax of scorer . head / rms(head).
  virtual void mix_streams(View streams, const DeviceWeight& scorer, float epsilon, View out) = 0;
  // A causal convolution of each channel, and then SiLU, in place. The taps are [channels, rows of
  // `history` + 1]. `history` holds the inputs that came before, and is moved on.
  virtual void convolve(const DeviceWeight& taps, View history, View values) = 0;
  // `state` has a token for each head, with a value for each pair of channels in whatever order the
  // backend likes. It starts as zeros, and is moved on.
  virtual void apply_delta_rule(const DeltaInputs& in, View state, View out) = 0;
  virtual void rotate(const Rotation& rotation, size_t first_position, View values) = 0;
  virtual void attend(const AttentionInputs& in, View out) = 0;
  // A store's experts start to load now, so other work should come between this and add_experts().
  virtual std::unique_ptr<Routing> route(const RoutedExperts& experts, View in) = 0;
  // Adds the chosen experts' weighted outputs to `sum`. Each is read once, for all of its tokens.
  virtual void add_experts(const RoutedExperts& experts, Routing& routing, View in, View sum) = 0;

  // If set, add_experts(), which may take minutes, calls it with each share of its work that is
  // done. It may throw.
  std::function<void(double share)> on_expert_progress;
  // If set, add_experts() calls it first.
  std::function<void(const RoutedExperts&, const Routing&)> on_routing;
};

}  // namespace kconv
