"""Answers one client's requests as the built-in runner does, until that client disconnects."""

from execubench.isolated.native import bindings
from execubench.isolated.worker.connection import Connection, accept_client

if __name__ == "__main__":
    bindings()  # It limits torch's threads, so it must be the first to import torch.
    from execubench.isolated.worker.session import Commands

    Commands(Connection(accept_client())).serve()
