// How likely a language model finds given tokens.
#pragma once

#include "connection.h"
#include "model.h"
#include "request.h"

namespace execubench {

// Runs a prompt, and then each further token as a decode step. Replies with the log-probability that each of those had,
// and with the likeliest tokens in its place.
void score(Model& model, const Request& request, Connection& connection);

}  // namespace execubench
