"""Makes reserved runs ready to be sent: their devices, uploads and request."""

import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from execubench.common.hashing import sha256_text
from execubench.common.locations import cache_dir, packaged
from execubench.devicefarm.aws.api import Farm, Json
from execubench.devicefarm.aws.catalogue import android_devices, check_account, device_arn
from execubench.devicefarm.aws.uploads import APP, PACKAGE, SPEC, ensure_upload, is_still_usable
from execubench.devicefarm.budget.cost import CLOSING_S
from execubench.devicefarm.budget.reservation import PricedUnit, positions
from execubench.devicefarm.package.model_addresses import Address, ModelAddresses, NotServedError, needed_until
from execubench.devicefarm.package.packer import Packer, spec_text
from execubench.devices.base import unit_salt
from execubench.devices.registry import between_measurements
from execubench.errors import ExecubenchError, TransientError
from execubench.harness.assignments import RunInstructions
from execubench.schemas.farm import PaidRun
from execubench.schemas.job import FarmOrigin
from execubench.schemas.plan import FarmSettings

CARRIER = packaged("devicefarm", "carrier", "carrier.apk")
FRESH_S = 300


@dataclass(frozen=True)
class _Package:
    arn: str
    checksums_sha256: str
    addresses: Sequence[Address]
    """Those of its models that the test host downloads."""

    @property
    def expires(self) -> datetime | None:
        return min((each.expires for each in self.addresses if each.expires), default=None)


@dataclass(frozen=True)
class Dispatch:
    """A ScheduleRun request whose uploads and addresses have been checked."""

    request: Json
    start_by: datetime | None
    checked_at: float = field(default_factory=time.monotonic)

    @property
    def is_stale(self) -> bool:
        return time.monotonic() - self.checked_at > FRESH_S


@dataclass
class Dispatcher:
    farm: Farm
    works: dict[tuple[str, int], PricedUnit]
    runs: Sequence[PaidRun]
    settings: FarmSettings
    carrier: Path = CARRIER
    devices: dict[str, str] = field(default_factory=dict)
    """ARNs by a run's device."""
    _packages: dict[object, _Package | ExecubenchError] = field(default_factory=dict)
    _sharing: threading.Lock = field(default_factory=threading.Lock)
    _app: str | None = None

    def can_send(self, run: PaidRun) -> bool:
        """Say whether this plan has all the work of a run. Another plan's run can share work with this one's."""
        return all((shard.work, shard.replicate) in self.works for shard in run.claims)

    def check(self) -> None:
        """Check all that can be known before the first minute is paid, and keep unmetered runs to their slots."""
        if unsent := self._unsent():
            slots = check_account(self.farm, self.settings.billing, (run.timeout_minutes for run in unsent))
            if slots and slots < self.settings.concurrency:
                self.settings = self.settings.model_copy(update={"concurrency": slots})
            phones = {run.device: self._works(run)[0].phone for run in unsent if run.device not in self.devices}
            catalogue = android_devices(self.farm) if phones else []
            self.devices |= {name: device_arn(phone, catalogue) for name, phone in phones.items()}

    def request(self, run: PaidRun) -> Dispatch:
        """Upload what a run needs, again if it would expire, and prove its models' addresses."""
        with self._sharing:  # Runs share the app and their model's package, which only the first of them uploads.
            if not (self._app and is_still_usable(self.farm, self._app)):
                self._app = ensure_upload(self.farm, self.carrier, APP)
            package = self._package(self._models(run))
        with tempfile.TemporaryDirectory() as folder:
            spec = Path(folder, "spec")
            spec.write_text(spec_text(run.name, package.checksums_sha256, self.farm.site.native))
            spec_arn = ensure_upload(self.farm, spec, SPEC)
        return Dispatch(self._request(run, package.arn, spec_arn), package.expires)

    def _request(self, run: PaidRun, package_arn: str, spec_arn: str) -> Json:
        device = {"attribute": "ARN", "operator": "IN", "values": [self.devices[run.device]]}
        return {
            "projectArn": self.farm.site.project,
            "name": run.name,
            "appArn": self._app,
            "deviceSelectionConfiguration": {"filters": [device], "maxDevices": 1},
            "test": {"type": "APPIUM_PYTHON", "testPackageArn": package_arn, "testSpecArn": spec_arn},
            "configuration": {"billingMethod": self.settings.billing.upper(), "insightsTypes": ["NONE"]},
            "executionConfiguration": {"jobTimeoutMinutes": run.timeout_minutes, "videoCapture": False},
        }

    def _package(self, models: object) -> _Package:
        """Return the package that all the runs of a model share. One that was rejected is not sent again."""
        known = self._packages.get(models)
        if known is None or (isinstance(known, _Package) and not self._is_usable(known)):
            try:
                self._packages[models] = self._upload([run for run in self._unsent() if self._models(run) == models])
            except TransientError:
                raise
            except ExecubenchError as error:
                self._packages[models] = error
        if isinstance(found := self._packages[models], ExecubenchError):
            raise found
        return found

    def _is_usable(self, package: _Package) -> bool:
        if package.expires and package.expires < needed_until(self.settings):
            return False
        try:
            for address in package.addresses:
                address.prove()
        except NotServedError:  # A repository may have been closed since, or a key withdrawn.
            return False
        return is_still_usable(self.farm, package.arn)

    def _upload(self, runs: Sequence[PaidRun]) -> _Package:
        site = self.farm.site
        models = {model.sha256: model for model in self._works(runs[0])[0].models}
        packer = Packer(ModelAddresses(models, self.settings, site.rehearsal))
        instructions_by_run = {run.name: self._instructions(run, packer) for run in runs}
        with tempfile.TemporaryDirectory(dir=cache_dir("test-host")) as folder:
            with between_measurements():
                checksums_sha256 = packer.write(path := Path(folder, "package.zip"), instructions_by_run, site.native)
            addresses = [*filter(None, packer.addresses.given.values())]
            return _Package(ensure_upload(self.farm, path, PACKAGE), checksums_sha256, addresses)

    def _instructions(self, run: PaidRun, packer: Packer) -> RunInstructions:
        works = self._works(run)
        assignments = [
            work.unit.part(positions(shard)).assignment(shard.folder)
            for work, shard in zip(works, run.claims, strict=True)
        ]
        assignments, downloads = packer.packed(assignments)
        return RunInstructions(
            origin=FarmOrigin(run=run.name, rehearsal=self.farm.site.rehearsal),
            assignments=assignments,
            downloads=downloads,
            stop_after_s=None if works[0].killed_after_minutes else 60 * run.timeout_minutes - CLOSING_S,
            device="host" if self.farm.site.on_host else "adb",
            # Derived, so that the salt of this machine's own phones stays here.
            unit_salt=sha256_text(f"devicefarm {unit_salt()}"),
        )

    def _unsent(self) -> list[PaidRun]:
        return [run for run in self.runs if run.state in ("reserved", "sending") and self.can_send(run)]

    def _works(self, run: PaidRun) -> list[PricedUnit]:
        return [self.works[shard.work, shard.replicate] for shard in run.claims]

    def _models(self, run: PaidRun) -> tuple[str, ...]:
        return tuple(model.sha256 for model in self._works(run)[0].models)
