#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

namespace kconv {

// The sines and cosines of a run of positions. Every layer asks for the same ones, so the last are
// kept.
class Turns {
 public:
  void prepare(std::span<const float> frequencies, float magnitude, size_t first_position,
               size_t count) {
    if (magnitude == magnitude_ && first_position == first_position_ &&
        count * frequencies.size() <= turns_.size() &&
        std::ranges::equal(frequencies, frequencies_)) {
      return;
    }
    frequencies_.assign(frequencies.begin(), frequencies.end());
    magnitude_ = magnitude;
    first_position_ = first_position;
    turns_.clear();
    for (size_t position = first_position; position < first_position + count; ++position) {
      for (const float frequency : frequencies) {
        const float angle = static_cast<float>(position) * frequency;
        turns_.push_back({std::cos(angle) * magnitude, std::sin(angle) * magnitude});
      }
    }
  }

  // `token` counts from the first position.
  void apply(size_t token, bool pairs_halves, float* values) const {
    const size_t gap = pairs_halves ? frequencies_.size() : 1;
    for (const Turn turn :
         std::span(turns_).subspan(token * frequencies_.size(), frequencies_.size())) {
      const float first = values[0];
      values[0] = first * turn.cosine - values[gap] * turn.sine;
      values[gap] = first * turn.sine + values[gap] * turn.cosine;
      values += pairs_halves ? 1 : 2;
    }
  }

 private:
  struct Turn {
    float cosine, sine;
  };

  std::vector<float> frequencies_;
  float magnitude_ = 0;
  size_t first_position_ = 0;
  std::vector<Turn> turns_;
};

}  // namespace kconv
