#include "convert/version.h"

namespace kconv {

std::string_view this_version() { return KCONV_VERSION; }

}  // namespace kconv
