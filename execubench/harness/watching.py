"""Holds a job to the files that were hashed for it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath

from execubench.devices.base import Device, Staged
from execubench.devices.host.device import Host
from execubench.devices.shell import DeviceError
from execubench.errors import ExecubenchError
from execubench.models.files import ModelFiles
from execubench.schemas.job import JobSpec


class FilesChangedError(ExecubenchError):
    """Nothing that the job measured can be trusted."""


class FileWatch:
    """Notes the files that an engine stages, and tells whether any has been written to or replaced since."""

    def __init__(self, device: Device, files: ModelFiles, spec: JobSpec) -> None:
        self._device = device
        self._first = len(device.staged)
        self._on_device: list[Staged] | None = None
        self._host = Host()
        if files.tokenizer and spec.model.tokenizer_sha256:  # This machine reads it too, whatever the device.
            self._host.stage(files.tokenizer, spec.model.tokenizer_sha256)

    def note_staged(self) -> None:
        """Take note once the engine has started, before another job stages its own. A file's last place counts."""
        self._on_device = list({each.sha256: each for each in self._device.staged[self._first :]}.values())

    @contextmanager
    def checked_after(self) -> Iterator[None]:
        """Check however the block ends, since a changed file can also be why it failed."""
        try:
            yield
        except BaseException:
            with suppress(DeviceError):  # What was finished on a device that has gone is kept.
                self._require_unchanged()
            raise
        self._require_unchanged()

    def _require_unchanged(self) -> None:
        if self._on_device is None:
            self.note_staged()
        for device, files in ((self._host, self._host.staged), (self._device, self._on_device or [])):
            for file, stamp in zip(files, device.stamps([each.path for each in files]), strict=True):
                if stamp != file.stamp:
                    raise FilesChangedError(
                        f"{PurePosixPath(file.path).name} was changed, replaced or deleted while the job ran, so "
                        "nothing that the job measured counts. Leave the file alone, and run again."
                    )
