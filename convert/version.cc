#include "convert/version.h"

namespace kconv {

std::string_view this_version() { return "0.1.0"; }

}  // namespace kconv
