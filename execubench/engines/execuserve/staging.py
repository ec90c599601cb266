"""A model's files in the app's folder, and their removal. Their name is the model's id in the app."""

import re
from collections.abc import Container
from dataclasses import dataclass
from itertools import count

from execubench.common.text import slug
from execubench.devices.adb.undo import HOME
from execubench.devices.base import Device
from execubench.devices.shell import DeviceError, command
from execubench.engines.base import stage_tokenizer
from execubench.engines.execuserve.app import App, models_folder
from execubench.engines.execuserve.build import PACKAGES
from execubench.models.files import ModelFiles
from execubench.schemas.job import JobSpec

# Marks the files that execubench put among the app's models.
STAGED = "execubench"
KINDS = ("pte", "tokenizer.json")


@dataclass(frozen=True)
class StagedModel:
    app: App
    spec: JobSpec

    def stage(self, files: ModelFiles) -> str:
        """Put the files there, under the id that an earlier job left if there is one, and return the id."""
        device = self.app.device
        folder = models_folder(self.app.build.package)
        present = device.run(f"ls {folder}").stdout.split()
        earlier = re.compile(rf"{re.escape(self._name)}(-try[0-9]+)?{re.escape(self._suffix)}(?=\.pte$)")
        model_id = next((match[0] for match in map(earlier.match, present) if match), self._name + self._suffix)
        stage_tokenizer(device, files, self.spec, f"{folder}/{model_id}.tokenizer.json")
        device.stage(files.pte, self.spec.model.sha256, f"{folder}/{model_id}.pte")
        return model_id

    def rename(self, model_id: str, barred: Container[str]) -> None:
        """Give the files an id that is not barred."""
        ids = (f"{self._name}-try{number}{self._suffix}" for number in count(2))
        new_id = next(each for each in ids if each not in barred)
        moves = [command("mv", f"{model_id}.{kind}", f"{new_id}.{kind}") for kind in KINDS]
        moved = self.app.device.run(" && ".join([f"cd {models_folder(self.app.build.package)}", *moves]))
        if moved.code:
            raise DeviceError(f"The model's files could not be renamed: {moved.said}. Run `execubench devices clean`.")

    @property
    def _name(self) -> str:
        """The app finds a model's family, and whether it is for Vulkan, in its name."""
        name = re.sub("-?vulkan", "", slug(self.spec.model.name))
        if "VulkanBackend" in self.spec.model.backends:
            name += "-vulkan"
        return name.strip("-.")

    @property
    def _suffix(self) -> str:
        return f"-{STAGED}-{self.spec.model.sha256[:8]}"


def clean_phone(device: Device) -> int:
    """Remove execubench's files from a phone, and return the bytes freed. Only for the holder of the device's lock.

    The app stays installed, with the models that it had before.
    """
    stems = [f"{models_folder(package)}/*-{STAGED}-{'[0-9a-f]' * 8}" for package in PACKAGES]
    ours = " ".join([HOME, *(f"{stem}.{kind}" for stem in stems for kind in KINDS)])
    device.undo_leftovers()
    sizes = device.run(f"du -sk {ours} 2>/dev/null").stdout.splitlines()
    if (removed := device.run(f"rm -rf {ours}")).code:
        raise DeviceError(f"The phone kept some of execubench's files: {removed.said}")
    return 1024 * sum(int(line.split()[0]) for line in sizes if line[:1].isdecimal())
