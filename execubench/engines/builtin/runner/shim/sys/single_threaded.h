// libstdc++ includes this header if it finds one, and zig's is an #error for a glibc older than 2.32.
#pragma once

static const char __libc_single_threaded = 0;
