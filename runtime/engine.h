#pragma once

#include "runtime/loaded_model.h"
#include "runtime/models/network.h"

namespace kconv {

// A network on a backend, taking any number of tokens a step at a time within bounded memory, and
// failing on values that are not finite. It holds nothing of any text.
class Engine {
 public:
  // The model and the backend must outlive it.
  Engine(const LoadedModel& loaded, Backend& backend);

  const std::string& origin() const { return loaded_.origin(); }
  const LoadedModel& loaded() const { return loaded_; }
  const Network& network() const { return *network_; }
  Backend& backend() const { return backend_; }

  // As Network's, for any number of tokens.
  void embed(std::span<const Token> tokens, size_t position, View states) const;
  void attend(size_t layer, const Past& past, size_t position, View states) const;
  // A layer with experts takes all the tokens at once, so that it reads each expert once.
  void feed_forward(size_t layer, View states) const;
  void logits(View states, std::span<float> out) const;

  // An input error that names the first step, since the last call, to give values that are not
  // finite. logits() calls it.
  void check() const;

 private:
  const LoadedModel& loaded_;
  Backend& backend_;
  std::unique_ptr<Network> network_;
};

}  // namespace kconv
