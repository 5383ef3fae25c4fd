#pragma once

#include "convert/models/architecture.h"
#include "runtime/backend.h"

namespace kconv {

// What one layer remembers of one sequence. Each kind of layer uses some of the members.
struct Past {
  CachePtr keys, values;
  Activations index_keys;
  Activations recent_inputs;  // of convolutions
  Activations sums;           // of the delta rule
};

// A model's forward pass, in steps that callers put in the order that suits them. Each token has a
// state, which every layer first lets attend and then feeds forward. It holds nothing of any text.
class Network {
 public:
  virtual ~Network() = default;

  virtual size_t layer_count() const = 0;
  virtual size_t state_width() const = 0;
  virtual size_t vocabulary_size() const = 0;
  virtual bool has_experts(size_t /*layer*/) const { return false; }
  // With room for `context` tokens.
  virtual Past make_past(size_t layer, size_t context) const = 0;

  // These two take consecutive tokens of one sequence, from `position`.
  virtual void embed(std::span<const Token> tokens, size_t position, View states) const = 0;
  virtual void attend(size_t layer, const Past& past, size_t position, View states) const = 0;
  // These take any tokens.
  virtual void feed_forward(size_t layer, View states) const = 0;
  virtual Activations logits(View states) const = 0;
};

// Checks every tensor's shape. `experts` is null if the model holds its own. It, `backend` and the
// model's files must outlive the network.
std::unique_ptr<Network> make_network(const Model& model, ExpertCache* experts, Backend& backend);

// The most tokens that the model was made for.
size_t trained_context(const Model& model);

}  // namespace kconv
