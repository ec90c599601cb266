"""`perfetto --txt -c - -o FILE`, with Perfetto's own protos. The CPU's rail draws 3 W for each core of a runner."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from google.protobuf import text_format
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TraceConfig

RAILS = ("S2M_VDD_CPUCL2", "VSYS_PWR_DISPLAY")


def runner_seconds():
    ticks = 0
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            name, _, rest = file.read_text().rpartition(") ")
            ticks += sum(map(int, rest.split()[11:13])) if "(qemu" in name else 0
    return ticks / os.sysconf("SC_CLK_TCK")


signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
assert sys.argv[1:5] == ["--txt", "-c", "-", "-o"]
(source,) = (each.config for each in text_format.Parse(sys.stdin.read(), TraceConfig()).data_sources)
assert source.name == "android.power"
assert source.android_power_config.collect_power_rails
trace = Trace()
trace.packet.add().system_info.utsname.machine = "aarch64"
described = trace.packet.add().power_rails
for index, name in enumerate(RAILS):
    described.rail_descriptor.add(index=index, rail_name=name)
while not signal.sigtimedwait([signal.SIGTERM], source.android_power_config.battery_poll_ms / 1000):
    now = time.clock_gettime(time.CLOCK_BOOTTIME)
    rails = trace.packet.add(timestamp=int(now * 1e9)).power_rails
    for index, joules in enumerate([3 * runner_seconds(), 0.5 * now]):
        rails.energy_data.add(index=index, timestamp_ms=int(now * 1000), energy=int(joules * 1e6))
Path(sys.argv[5]).write_bytes(trace.SerializeToString())
