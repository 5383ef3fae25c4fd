#include "runtime/cpu/attention.h"

#include "convert/graph/scratch.h"
#include "runtime/cpu/cpu_cache.h"
#include "runtime/cpu/float_products.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/routing.h"

namespace kconv {
namespace {

// Queries that share a key head are taken together, so that each key is decoded once for them all.
constexpr size_t kMostQueries = 48;
constexpr size_t kTileKeys = kPanelRows;

// The keys that the token sees, in order.
std::vector<size_t> choose_keys(const KeyChoice& choice, size_t token, size_t visible) {
  std::vector<float> scores(visible);
  const Scratch space(visible);
  const std::span<float> products = space.floats();
  for (size_t head = 0; head < choice.queries.heads; ++head) {
    dot_rows({choice.queries.at(token, head), 1, 0},
             {choice.keys.data, visible, choice.keys.token_stride}, choice.keys.width,
             {products.data(), 0});
    const float weight = choice.weights.at(token)[head];
    for (size_t i = 0; i < visible; ++i) scores[i] += weight * std::max(products[i], 0.0F);
  }
  std::vector<size_t> chosen = largest(scores, choice.count);
  std::ranges::sort(chosen);
  return chosen;
}

// Some of a key head's queries, which count through its query heads and then through the tokens.
class QueryBlock {
 public:
  // They see the keys in `chosen` or, if it is empty, all in the window that ends with themselves.
  QueryBlock(const AttentionInputs& in, size_t key_head, size_t first, size_t count,
             std::span<const size_t> chosen)
      : in_(in),
        keys_(CpuCache::of(in.keys)),
        sharing_(in.queries.heads / keys_.heads()),
        key_head_(key_head),
        first_(first),
        count_(count),
        chosen_(chosen),
        first_key_(round_down(earliest(0), kTileKeys)),
        key_count_(visible(count - 1) - first_key_),
        scores_(count * key_count_),
        tile_(kTileKeys * keys_.width() + kPanelRows) {}

  void score(bool is_exact) const {
    const size_t width = keys_.width();
    const Scratch gathered(count_ * width);
    for (size_t i = 0; i < count_; ++i) {
      std::copy_n(own(in_.queries, i), width, &gathered.floats()[i * width]);
    }
    const Vectors queries{gathered.floats().data(), count_, width};
    for_each_slice(
        key_count_,
        [&](size_t first, size_t count) {
          const Outputs out{&scores_.floats()[first], key_count_};
          if (is_exact || count_ > kMostDotInputs) {
            multiply_rows(queries, decode(keys_, first, count), width, out);
          } else {
            dot_rows(queries, decode(keys_, first, count), width, out);
          }
        },
        kTileKeys);
    for (size_t i = 0; i < count_; ++i) {
      const std::span<float> row = scores_.floats().subspan(i * key_count_, key_count_);
      const size_t begin = earliest(i) - first_key_;
      const size_t end = visible(i) - first_key_;
      std::ranges::fill(row.first(begin), 0);
      softmax(row.subspan(begin, end - begin), in_.scale);
      std::ranges::fill(row.subspan(end), 0);
    }
  }

  void mix_values(View out) const {
    const CpuCache& values = in_.values != nullptr ? CpuCache::of(*in_.values) : keys_;
    const Scratch sums(count_ * out.width);
    std::ranges::fill(sums.floats(), 0);
    for_each_slice(
        key_count_,
        [&](size_t first, size_t count) {
          add_combined_rows({&scores_.floats()[first], count_, key_count_},
                            decode(values, first, count), out.width,
                            {sums.floats().data(), out.width});
        },
        kTileKeys);
    for (size_t i = 0; i < count_; ++i) {
      std::copy_n(&sums.floats()[i * out.width], out.width, own(out, i));
    }
  }

 private:
  size_t visible(size_t i) const {
    return chosen_.empty() ? in_.position + (first_ + i) / sharing_ + 1 : chosen_.size();
  }
  size_t earliest(size_t i) const {
    return in_.window == 0 ? 0 : visible(i) - std::min(visible(i), in_.window);
  }
  float* own(const View& view, size_t i) const {
    return view.at((first_ + i) / sharing_, key_head_ * sharing_ + (first_ + i) % sharing_);
  }

  Vectors decode(const CpuCache& cache, size_t first, size_t count) const {
    float* tile = tile_.floats().data();
    if (chosen_.empty()) cache.read(key_head_, first_key_ + first, count, tile);
    for (size_t i = 0; !chosen_.empty() && i < count; ++i) {
      cache.read(key_head_, chosen_[first + i], 1, tile + i * cache.width());
    }
    return {tile, count, cache.width()};
  }

  const AttentionInputs& in_;
  const CpuCache& keys_;
  size_t sharing_, key_head_, first_, count_;
  std::span<const size_t> chosen_;
  size_t first_key_;  // starts a tile, so that sums have the same order in any batch
  size_t key_count_;
  Scratch scores_, tile_;
};

}  // namespace

void attend_on_cpu(Workers& workers, bool is_exact, const AttentionInputs& in, View out) {
  std::vector<std::vector<size_t>> chosen(in.queries.tokens);
  if (in.choice != nullptr) {
    workers.run(in.queries.tokens, 1, [&](size_t token) {
      const size_t visible = in.position + token + 1;
      if (visible > in.choice->count) chosen[token] = choose_keys(*in.choice, token, visible);
    });
  }
  // Blocks keep within a group, which is one token if each has its own keys. A single token's are
  // smaller, to give more workers a share.
  const size_t key_heads = CpuCache::of(in.keys).heads();
  const size_t groups = in.choice != nullptr ? in.queries.tokens : 1;
  const size_t group_size = in.queries.tokens / groups * in.queries.heads / key_heads;
  const size_t most = in.queries.tokens == 1 ? kMostQueries / 4 : kMostQueries;
  const size_t blocks = divide_up(group_size, most);
  constexpr size_t kTaskProducts = 16 * kKiB;
  const size_t step =
      divide_up(kTaskProducts,
                std::min(most, group_size) * (in.position + in.queries.tokens) * in.queries.width);
  workers.run(key_heads * groups * blocks, step, [&](size_t task) {
    const size_t group = task / blocks % groups;
    const size_t first = task % blocks * most;
    const QueryBlock block(in, task / blocks / groups, group * group_size + first,
                           std::min(most, group_size - first), chosen[group]);
    block.score(is_exact);
    block.mix_values(out);
  });
}

uint64_t attention_working_bytes(size_t key_count, size_t key_width) {
  return kF32.bytes_for(kMostQueries * key_count + (kTileKeys + kMostQueries) * key_width);
}

}  // namespace kconv
