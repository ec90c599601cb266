// The commands for a language model.
#pragma once

#include "connection.h"
#include "model.h"
#include "request.h"

namespace execubench {

// Runs tokens, and replies with the logits that follow the last.
void feed(Model& model, const Request& request, Connection& connection);

// Runs tokens and then the decode loop. Replies with each sampled token and its times, and last with why it stopped.
void generate(Model& model, const Request& request, Connection& connection);

}  // namespace execubench
