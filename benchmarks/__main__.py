"""``make bench [ARGS="NAME..."]``. Run it on an idle machine. It exits 1 if a target is missed."""

import logging
import sys
from importlib import import_module

from execubench.errors import ExecubenchError, choices_hint

USUAL = (
    "startup",
    "launch",
    "cached_run",
    "overhead",
    "aar_overhead",
    "inspect_speed",
    "pte_mutations",
    "limits",
    "sampler",
    "paid_seconds",
    "s3_campaign",
    "tensor_rows",
)
# Each takes a long time.
ON_REQUEST = (
    "memory_prediction",
    "vision_memory",
    "farm_faults",
    "sharing",
    "verdicts",
    "llm_verdicts",
    "honest_changes",
    "scale",
    "publishing",
    "real_outputs",
    "sustained",
    "commands",
)


def main() -> None:
    log = logging.getLogger("execubench")  # Not the root's, which would show Prefect's lines too.
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    missed = []
    for name in sys.argv[1:] or USUAL:
        if name not in USUAL + ON_REQUEST:
            sys.exit(f"There is no benchmark {name!r}. {choices_hint(name, USUAL + ON_REQUEST)}")
        print(f"{name}:", flush=True)
        try:
            missed += [] if import_module(f".{name}", __package__).main() else [name]
        except ExecubenchError as error:
            sys.exit(f"Error: {error}")
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
