"""Runs the command line in a fork of a process that has imported it already.

Importing Prefect takes most of a short command's time, and the tests run hundreds. Each command still has a process of
its own, with its own variables, folder, network namespace, signals and exit code.
"""

import atexit
import ctypes
import importlib
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

PRELOADED = "tests.support.preloaded_libraries"

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload([PRELOADED])


class ForkedCommand:
    """What the tests use of `subprocess.Popen`, with text pipes for stdout and stderr."""

    def __init__(self, arguments, folder, variables, mounts=None):
        network = Path(f"/proc/{os.getpid()}/task/{threading.get_native_id()}/ns/net")
        namespaces = [network, mounts] if mounts else [network]
        readers, writers = zip(forks.Pipe(duplex=False), forks.Pipe(duplex=False), strict=True)
        self._process = forks.Process(target=_run, args=(arguments, folder, variables, namespaces, writers))
        self._process.start()
        self.pid = self._process.pid
        self.stdout, self.stderr = (os.fdopen(os.dup(each.fileno())) for each in readers)
        for end in (*readers, *writers):
            end.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdout.close()
        self.stderr.close()
        self.wait(60)

    @property
    def returncode(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("execubench", timeout)
        return self.returncode

    def communicate(self, timeout):
        with ThreadPoolExecutor() as pool:
            outputs = [pool.submit(pipe.read) for pipe in (self.stdout, self.stderr)]
            try:
                self.wait(timeout)
            finally:
                self.kill()
            return [each.result() for each in outputs]

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self._process.kill()


def _run(arguments, folder, variables, namespaces, writers):
    for descriptor, pipe in enumerate(writers, 1):
        os.dup2(pipe.fileno(), descriptor)
        pipe.close()
    for namespace in namespaces:
        if namespace.exists() and not namespace.samefile(f"/proc/self/ns/{namespace.name}"):
            assert ctypes.CDLL(None).setns(os.open(namespace, os.O_RDONLY), 0) == 0
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    importlib.import_module(PRELOADED)  # The fork server passes over an import that fails, which would cost minutes.
    _read_settings_again()

    from execubench.cli import main

    try:
        main(arguments)
    finally:
        atexit._run_exitfuncs()  # multiprocessing leaves without them.
        sys.stdout.flush()


def _read_settings_again():
    """huggingface_hub and Prefect read their variables as they are imported. The command line sets Prefect's first."""
    from huggingface_hub import constants, hf_api
    from prefect.context import refresh_global_settings_context
    from prefect.logging.configuration import setup_logging

    from execubench.flows.serving import settings

    hf_api.api.endpoint = importlib.reload(constants).ENDPOINT
    configure_prefect = settings.configure_prefect

    def configure_and_refresh(verbose=False):
        configure_prefect(verbose)
        refresh_global_settings_context()
        if verbose:
            setup_logging(incremental=False)

    settings.configure_prefect = configure_and_refresh
