"""Makes reserved runs ready to be sent: their devices, uploads and request."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from execubench.devicefarm.api import Farm, Json
from execubench.devicefarm.catalogue import android_devices, check_account, device_arn
from execubench.devicefarm.model_addresses import ModelAddresses
from execubench.devicefarm.package import Packer
from execubench.devicefarm.sharding import CLOSING_S, positions
from execubench.devicefarm.spec import spec_text
from execubench.devicefarm.uploads import APP, PACKAGE, SPEC, ensure_upload
from execubench.devicefarm.work import Work
from execubench.devices.lock import out_of_the_way
from execubench.devices.salt import unit_salt
from execubench.errors import ExecubenchError, TransientError
from execubench.harness.order import Order
from execubench.hashing import sha256_text
from execubench.locations import cache_dir, packaged
from execubench.schemas.farm import PaidRun
from execubench.schemas.job import FarmOrigin
from execubench.schemas.plan import FarmSettings

CARRIER = packaged("devicefarm", "carrier", "carrier.apk")


@dataclass(frozen=True)
class _Package:
    arn: str
    checksums_sha256: str


@dataclass
class Dispatcher:
    farm: Farm
    works: dict[tuple[str, int], Work]
    runs: Sequence[PaidRun]
    settings: FarmSettings
    carrier: Path = CARRIER
    devices: dict[str, str] = field(default_factory=dict)
    """ARNs by a run's device."""
    _packages: dict[object, _Package | ExecubenchError] = field(default_factory=dict)
    _requests: dict[str, Json] = field(default_factory=dict)
    _app: str | None = None

    def can_send(self, run: PaidRun) -> bool:
        """Another plan's run can share work with this one's."""
        return all((claim.work, claim.replicate) in self.works for claim in run.claims)

    def check(self) -> None:
        """All that can be known before the first minute is paid."""
        if unsent := self._unsent():
            check_account(self.farm, self.settings.billing, (run.timeout_minutes for run in unsent))
            phones = {run.device: self._works(run)[0].phone for run in unsent if run.device not in self.devices}
            catalogue = android_devices(self.farm) if phones else []
            self.devices |= {name: device_arn(phone, catalogue) for name, phone in phones.items()}

    def request(self, run: PaidRun) -> Json:
        if run.name not in self._requests:
            self._app = self._app or ensure_upload(self.farm, self.carrier, APP)
            package = self._package(self._models(run))
            with tempfile.TemporaryDirectory() as folder:
                (spec := Path(folder, "spec")).write_text(
                    spec_text(run.name, package.checksums_sha256, self.farm.site.native)
                )
                self._requests[run.name] = self._request(run, package.arn, ensure_upload(self.farm, spec, SPEC))
        return self._requests[run.name]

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
        """One for all the runs of a model. One that was rejected is not sent again."""
        if models not in self._packages:
            try:
                self._packages[models] = self._upload([run for run in self._unsent() if self._models(run) == models])
            except TransientError:
                raise
            except ExecubenchError as error:
                self._packages[models] = error
        if isinstance(found := self._packages[models], ExecubenchError):
            raise found
        return found

    def _upload(self, runs: Sequence[PaidRun]) -> _Package:
        site, models = self.farm.site, {model.sha256: model for model in self._works(runs[0])[0].models}
        packer = Packer(ModelAddresses(models, self.settings.model_bucket, site.rehearsal))
        orders = {run.name: self._order(run, packer) for run in runs}
        with tempfile.TemporaryDirectory(dir=cache_dir("test-host")) as folder:
            with out_of_the_way():
                checksums_sha256 = packer.write(path := Path(folder, "package.zip"), orders, site.native)
            return _Package(ensure_upload(self.farm, path, PACKAGE), checksums_sha256)

    def _order(self, run: PaidRun, packer: Packer) -> Order:
        works = self._works(run)
        errands = [work.errand(claim.folder, positions(claim)) for work, claim in zip(works, run.claims, strict=True)]
        errands, downloads = packer.packed(errands)
        return Order(
            origin=FarmOrigin(run=run.name, rehearsal=self.farm.site.rehearsal),
            errands=errands,
            downloads=downloads,
            stop_after_s=None if works[0].killed_after_minutes else 60 * run.timeout_minutes - CLOSING_S,
            device="host" if self.farm.site.on_host else "adb",
            # Derived, so that the salt of this machine's own phones stays here.
            unit_salt=sha256_text(f"devicefarm {unit_salt()}"),
        )

    def _unsent(self) -> list[PaidRun]:
        return [run for run in self.runs if run.state in ("reserved", "sending") and self.can_send(run)]

    def _works(self, run: PaidRun) -> list[Work]:
        return [self.works[claim.work, claim.replicate] for claim in run.claims]

    def _models(self, run: PaidRun) -> tuple[str, ...]:
        return tuple(model.sha256 for model in self._works(run)[0].models)
