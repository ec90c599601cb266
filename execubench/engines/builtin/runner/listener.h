// How the runner gets its one connection.
#pragma once

namespace execubench {

// Listens on a free loopback port, prints the port and a new key on stdout, and returns the socket of the first client
// that sends that key. Throws if none does in time.
int accept_client();

}  // namespace execubench
