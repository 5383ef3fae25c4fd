#pragma once

#include "convert/plan.h"

namespace kconv {

// An imatrix seldom covers the head, although its error reaches the logits directly. Its inputs are
// what the final norm has just scaled, so that norm's weights say which columns count. If the head,
// or the embedding tied to it, is to be searched without importance, this gives it that estimate.
void estimate_head_importance(std::span<Section> sections);

}  // namespace kconv
