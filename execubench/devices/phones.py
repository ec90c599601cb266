"""Phones by name, and whether a model's memory fits one. docs/devices.md gives the grounds for each figure.

A phone is in the shipped tiers, in Device Farm, or in a record that was built into a store from dumps.
"""

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from execubench.common.files import MIB
from execubench.common.locations import packaged_yaml
from execubench.common.text import slug
from execubench.devices.android.probe import MOMENTARY, device_record, dump_folders, read_dumps
from execubench.devices.specs import GIB, chip_of, designs, product_named, size_holding, specs
from execubench.errors import EvidenceError, ExecubenchError, choices_hint
from execubench.schemas.base import Model, Provenance, Rate, Text
from execubench.schemas.device import DeviceRecord
from execubench.store.opening import open_store
from execubench.store.records import read_record, write_record

log = logging.getLogger(__name__)

Tier = Literal["A", "A+", "B", "C"]

RECORDS = "devices"
MAX_NAME = 200

# Mid-range phones are taken to need three times as long as those with a fast core.
SLOW_FACTOR = 3
FAST_FROM_MHZ = 3000
DOLLARS_PER_MINUTE = 0.17

Verdict = Literal["fits", "tight", "does not fit", "unknown"]

# ExecuServe adds this much for itself, and refuses to load a model above this share of MemTotal.
APP_BYTES = 300 * MIB
BUDGET_PERCENT = 65
# The least share of MemTotal that was available on idle phones with up to so many GiB of it.
AVAILABLE_PERCENT = {4: 26, 6: 44, 8: 48, math.inf: 50}
# Samsung's and Xiaomi's memory guards have killed an app at this PSS. Other phones have run larger ones.
GUARD_BYTES = 6 * 10**9

FORMULA = (
    f"needed = peak + {APP_BYTES // MIB} MiB; budget = {BUDGET_PERCENT}% of MemTotal; "
    f"tight above min(an idle phone's available memory, {GUARD_BYTES / 10**9:g} GB), where that is "
    f"{min(AVAILABLE_PERCENT.values())} to {max(AVAILABLE_PERCENT.values())}% of MemTotal, by its size"
)


class Listed(Model):
    name: Text
    listed_as: Text | None = None
    maker: Text
    model_id: Text
    tier: Tier
    android: Text
    soc: Text
    topology: Annotated[str, Field(pattern=r"^\d+(\+\d+)*$")]
    max_mhz: Rate
    mem_total_gib: Rate


class Listing(Model):
    source: Text
    phones: list[Listed]


@dataclass(frozen=True)
class Phone:
    id: str
    """Device Farm's model id, or the id of a built record."""
    name: str
    tier: Tier | None
    """None for a built record."""
    android: str
    soc: str | None
    soc_name: str | None
    topology: str | None
    max_mhz: float | None
    mem_total_bytes: int | None
    marketed_gb: int | None
    source: str
    marketed_provenance: Provenance = "published"


def find_phones(name: str, store: Path | None = None) -> list[Phone]:
    """Return the phones that a name, a model id, a tier, ``all`` or a built record's id stands for. Never none."""
    bare = re.sub(r"(?i)^\s*farm\s*:", "", unicodedata.normalize("NFKC", name[:MAX_NAME])).strip()
    known = _shipped_names()
    if found := _match(bare, known):
        return found
    built = _built_names(store) if store else {}
    if found := _match(bare, built):
        return found
    # What follows `adb:` may be a serial number.
    quoted = bare.partition(":")[0]
    raise ExecubenchError(
        f"There is no phone named {quoted!r}. {choices_hint(quoted, known | built)} "
        "`execubench devices table` lists the phones, and `execubench devices build` adds one."
    )


@cache
def listing() -> Listing:
    return Listing.model_validate(packaged_yaml("devices/phones.yaml"))


def shipped_phones() -> list[Phone]:
    return [_listed_phone(each) for each in listing().phones]


def built_phones(store: Path) -> list[Phone]:
    return [phone_of(record) for record in _built_records(store)]


def registry_problems() -> list[str]:
    """List where the shipped phones, specs and core designs contradict each other."""
    keys = {
        "phones.yaml": [_key(name) for each in listing().phones for name in (each.name, each.model_id)],
        "specs.yaml": [name for each in specs().products for name in each.names] + [c.code for c in specs().chips],
        "cores.yaml": [f"{each.implementer} {each.part}, variant {each.variant}" for each in designs()],
    }
    problems = [f"{file}: {key} is listed twice" for file in keys for key, n in Counter(keys[file]).items() if n > 1]
    for phone in shipped_phones():
        if not chip_of(phone.soc or "", product_named(phone.id)):
            problems.append(f"specs.yaml: lacks the chip of the {phone.name}")
        if phone.marketed_gb is None:
            problems.append(f"specs.yaml: has no size of RAM that fits the MemTotal of the {phone.name}")
    return problems


def _key(name: str) -> str:
    """Normalise a name for matching. A plus is no punctuation: tier A+ is not tier A, and a Pro+ is not a Pro."""
    return re.sub(r"[^\w+]|_", "", name.casefold().replace("plus", "+"))


def _match(name: str, known: dict[str, list[Phone]]) -> list[Phone]:
    return next((phones for each, phones in known.items() if _key(name) in _spellings(each, phones)), [])


def _spellings(name: str, phones: list[Phone]) -> set[str]:
    """Return a name with and without the maker's name, `Galaxy` and `5G`."""
    names = {name, name.removeprefix("Galaxy "), name.removesuffix(" 5G")}
    makers = {each.maker for each in listing().phones if [each.model_id] == [phone.id for phone in phones]}
    return {_key(maker + each) for maker in {"", *makers} for each in names} - {""}


def _shipped_names() -> dict[str, list[Phone]]:
    names = {"all": shipped_phones()}
    for listed, phone in zip(listing().phones, names["all"], strict=True):
        names.setdefault(f"tier-{listed.tier.lower()}", []).append(phone)
        product = product_named(listed.model_id)
        aliases = [listed.name, listed.model_id, listed.listed_as, product.reported_as if product else None]
        names |= {alias: [phone] for alias in aliases if alias}
    return names


def _built_names(store: Path) -> dict[str, list[Phone]]:
    names: dict[str, list[Phone]] = {}
    for record in _built_records(store):
        phone = phone_of(record)
        for name in {record.id, record.model, phone.name}:
            names.setdefault(name, []).append(phone)
    return names


def _built_records(store: Path) -> list[DeviceRecord]:
    try:
        return [read_record(path, DeviceRecord) for path in sorted(store.glob(f"{RECORDS}/[!.]*.json"))]
    except EvidenceError as error:
        raise EvidenceError(f"{error}. Delete that file, or run `execubench devices build` again.") from None


def _listed_phone(listed: Listed) -> Phone:
    product = product_named(listed.model_id)
    mem_total_bytes = round(listed.mem_total_gib * GIB)
    return Phone(
        id=listed.model_id,
        name=listed.name,
        tier=listed.tier,
        android=listed.android,
        soc=listed.soc,
        soc_name=product.chip if product else None,
        topology=listed.topology,
        max_mhz=listed.max_mhz,
        mem_total_bytes=mem_total_bytes,
        marketed_gb=size_holding(mem_total_bytes, product.ram_gb) if product else None,
        source=listing().source,
    )


def phone_of(record: DeviceRecord) -> Phone:
    def value(name: str, *kinds: type) -> Any:
        fact = record.facts.get(name)
        return fact.value if fact and type(fact.value) in kinds else None

    mem_total_kib = value("mem_total_kib", int)
    name = value("name", str) or record.model
    return Phone(
        id=record.id,
        name=f"{name} (stand-in)" if record.kind == "stand-in" and name != record.model else name,
        tier=None,
        android=record.os_version,
        soc=value("soc", str),
        soc_name=value("soc_name", str),
        topology=value("topology", str),
        max_mhz=value("max_mhz", int, float),
        mem_total_bytes=mem_total_kib * 1024 if mem_total_kib else None,
        marketed_gb=value("marketed_ram_gb", int),
        source=f"devices/{record.id}.json in the store",
        marketed_provenance=marketed.provenance if (marketed := record.facts.get("marketed_ram_gb")) else "unknown",
    )


def build_records(roots: Iterable[Path], store: Path) -> list[DeviceRecord]:
    """Build and keep a record for each folder. Nothing is written unless every folder gives one."""
    folders = {folder.resolve(): folder for root in roots for folder in dump_folders(root)}
    records = [_record_of(folder) for folder in folders.values()]
    for record in records:
        keep_record(record, store)
    return records


def keep_record(record: DeviceRecord, store: Path) -> None:
    path = record_path(store, record)
    path.parent.mkdir(parents=True, exist_ok=True)
    if changed := _changed_facts(path, record):
        log.warning("Replacing the record of %s, which differed in: %s", record.id, ", ".join(changed))
    write_record(path, record)
    open_store(store).share(path)


def record_path(store: Path, record: DeviceRecord) -> Path:
    return store / RECORDS / f"{record.id}.json"


def _record_of(folder: Path) -> DeviceRecord:
    record = device_record(read_dumps(folder))
    if not record.cores and all(fact.value is None for fact in record.facts.values()):
        raise ExecubenchError(
            f"The dumps in {folder} say nothing of a phone. If they hold an error of adb, take them again "
            "with `execubench devices probe`."
        )
    if record.facts["fingerprint"].value is None:
        log.warning("%s has no getprop dump with ro.build.fingerprint, so its id stands for no firmware", folder)
    if record.facts["arm64_userspace"].value is False:
        log.warning("The system in %s can't run arm64 programs", folder)
    return record


def _changed_facts(path: Path, record: DeviceRecord) -> list[str]:
    """List the facts in which a record differs from the stored one.

    One id can have several sizes of RAM, and later dumps can be fewer.
    """
    try:
        before = read_record(path, DeviceRecord).facts
    except EvidenceError:
        return []
    known = {name: fact.value for name, fact in before.items() if fact.value is not None and name not in MOMENTARY}
    return [name for name, fact in record.facts.items() if known.get(name, fact.value) != fact.value]


@dataclass(frozen=True)
class FarmPhone:
    """A phone in Device Farm, as a plan names it: `farm:NAME`, or `farm:NAME@ANDROID` to choose the system."""

    model_id: str
    android: str
    known: Phone | None
    """Its entry in the registry."""

    @property
    def name(self) -> str:
        return self.known.name if self.known else self.model_id

    @property
    def spelling(self) -> str:
        return f"farm:{self.model_id}@{self.android}"

    @property
    def slug(self) -> str:
        """A Galaxy S25+ is no Galaxy S25."""
        return slug(self.name.replace("+", " plus"))

    @property
    def slowness(self) -> int:
        return 1 if self.known and (self.known.max_mhz or 0) >= FAST_FROM_MHZ else SLOW_FACTOR

    def device_id(self, rehearsal: bool) -> str:
        return f"{'rehearsal' if rehearsal else 'farm'}-{self.slug}-{slug(self.android)}"


def usual_spelling(spelling: str) -> str:
    """Return a phone as people name it: `farm:pixel-10@16` for `farm:GLBW0@16`."""
    (phone,) = farm_phones(spelling)
    return f"farm:{phone.slug}@{phone.android}" if phone.known else spelling


def farm_phones(spelling: str) -> list[FarmPhone]:
    """Return the phones that a name stands for.

    With an Android version, any model id or name of Device Farm's catalogue will do.
    """
    name, _, android = (part.strip() for part in spelling.partition(":")[2].partition("@"))
    if not name or not re.fullmatch(r"([0-9]{1,2}(\.[0-9]){0,2})?", android):
        raise ExecubenchError("Name a phone in Device Farm as farm:pixel-10, farm:tier-a or farm:MODEL_ID@15.")
    try:
        return [FarmPhone(phone.id, android or phone.android, phone) for phone in find_phones(name)]
    except ExecubenchError as error:
        if android:
            return [FarmPhone(name, android, None)]
        raise ExecubenchError(f"{error} For another phone of Device Farm, add its Android: farm:MODEL_ID@15.") from None


@dataclass(frozen=True)
class Fit:
    verdict: Verdict
    needed_bytes: int
    """With the app's own share. Only a lower bound where the peak is unknown."""
    budget_bytes: int | None
    """None where the phone's MemTotal is unknown."""
    tight_above_bytes: int | None
    formula: str
    reason: str


def fit(peak_bytes: int | None, lower_bound_bytes: int, phone: Phone) -> Fit:
    """Judge a predicted peak. A lower bound alone can rule a model out, but never in."""
    needed = max(peak_bytes or 0, lower_bound_bytes) + APP_BYTES
    if phone.mem_total_bytes is None:
        reason = f"The record of the {phone.name} has no MemTotal: build it again with a meminfo dump."
        return Fit("unknown", needed, None, None, FORMULA, reason)
    budget = phone.mem_total_bytes * BUDGET_PERCENT // 100
    available = next(percent for gib, percent in AVAILABLE_PERCENT.items() if phone.mem_total_bytes <= gib * 2**30)
    tight_above = min(phone.mem_total_bytes * available // 100, GUARD_BYTES)
    verdict, finding = _judge(needed, budget, tight_above, peak_known=peak_bytes is not None)
    amount = _mib(needed) if peak_bytes is not None else f"at least {_mib(needed)}"
    reason = (
        f"With {_mib(APP_BYTES)} for the app it needs {amount} of the {phone.name}'s {_mib(budget)} budget{finding}."
    )
    return Fit(verdict, needed, budget, tight_above, FORMULA, reason)


def _judge(needed: int, budget: int, tight_above: int, peak_known: bool) -> tuple[Verdict, str]:
    if needed > budget:
        return "does not fit", f", which is {BUDGET_PERCENT}% of MemTotal, the limit that ExecuServe sets for a load"
    if not peak_known:
        return "unknown", ", and only a run can show how much more"
    if needed > GUARD_BYTES:
        return "tight", f", and some makers' memory guards kill an app at {GUARD_BYTES / 10**9:g} GB"
    if needed > tight_above:
        return "tight", f", and an idle phone may have no more than {_mib(tight_above)} available"
    return "fits", ""


def _mib(size: int) -> str:
    return f"{size / MIB:,.0f} MiB"


def price(minutes: float, is_metered: bool) -> str:
    return f"${minutes * DOLLARS_PER_MINUTE:,.2f}" if is_metered else "unmetered, on the account's slots"
