#pragma once

#include "formats/journal.h"

namespace kconv {

// "K/N", or "auto" for this process's place in its MPI job, Slurm step or Slurm array.
Part parse_part(std::string_view text);

}  // namespace kconv
