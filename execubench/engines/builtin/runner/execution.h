// The commands for any method.
#pragma once

#include "connection.h"
#include "model.h"
#include "request.h"

namespace execubench {

// Runs the method several times on the same inputs. Replies with each output of the last run, and then with the times.
void execute(Model& model, const Request& request, Connection& connection);

// Runs the method once as an encoder, and replies with its time. Its output stays on the device, for the decoder.
void encode(Model& model, const Request& request, Connection& connection);

// Runs a method for `duration_ns`: flat out, or on a frame every `period_ns`. It gives counts, and no outputs.
void repeat(Model& model, const Request& request, Connection& connection);

}  // namespace execubench
