"""Prefect's own command line, for the server and the worker that execubench starts."""

import runpy

from execubench.common.startup import collect_garbage_less_often

if __name__ == "__main__":
    collect_garbage_less_often()
    runpy.run_module("prefect", run_name="__main__", alter_sys=True)
