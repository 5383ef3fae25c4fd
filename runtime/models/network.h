#pragma once

#include "convert/models/architecture.h"
#include "runtime/backend.h"

namespace kconv {

// A model's forward pass, with the cache of the tokens that it has seen.
class Network {
 public:
  virtual ~Network() = default;

  // Takes the tokens at `position` and after, and returns their states after the last layer.
  virtual Activations advance(std::span<const Token> tokens, size_t position) = 0;
  virtual Activations logits(View states) = 0;
};

// Checks every tensor's shape. The cache has room for `context` tokens. `experts` is null if the
// model holds its own. It, `backend` and the model's files must outlive the network.
std::unique_ptr<Network> make_network(const Model& model, ExpertCache* experts, Backend& backend,
                                      size_t context);

}  // namespace kconv
