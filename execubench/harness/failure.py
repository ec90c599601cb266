"""How a job or a comparison records the way it ended."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from execubench.common.privacy import without_local_names
from execubench.devices.base import Device
from execubench.errors import ExecubenchError, in_words


class OutOfTime(KeyboardInterrupt):
    """Raised into a job that must end now, with the reason. The request under way is not recorded."""


@contextmanager
def recording_the_end(close: Callable[[str, str | None], object], device: Device, what: str) -> Iterator[None]:
    """Call ``close`` with the final state of the block's work, and with its failure.

    A failure of the model, the engine or the device is a result: the record says what it was. Anything else, Ctrl-C
    included, is recorded too and then raised again.
    """
    try:
        yield
    except Exception as error:
        close("failed", without_local_names(device.scrubbed(in_words(error))))
        if not isinstance(error, ExecubenchError):
            raise
    except BaseException as error:
        why = str(error) if isinstance(error, OutOfTime) else f"The {what} was interrupted."
        close("interrupted", f"{why} Finished requests are kept.")
        raise
    else:
        close("complete", None)
