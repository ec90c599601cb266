// The state of the process as a whole.
#pragma once

#include "reply.h"
#include "request.h"

namespace execubench {

// Describes the process: its id, threads, backends, allowed CPUs, page size, seccomp mode and memory.
Reply status();

// Returns when the pool's threads sleep, or after a second. They spin for a while after their last work.
void rest();

// adbd's children inherit a score that shields them when memory runs out. This gives the process that of an app.
void become_killable();

// Drops each `file` of the request from the page cache, and says how many of their pages are still there.
Reply evict(const Request& request);

}  // namespace execubench
