// The state of the process as a whole.
#pragma once

#include "reply.h"

namespace execubench {

// Describes the process: its id, threads, backends, allowed CPUs, page size, seccomp mode and memory.
Reply status();

// Returns when the pool's threads sleep, or after a second. They spin for a while after their last work.
void rest();

}  // namespace execubench
