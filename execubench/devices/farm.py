"""A phone in Device Farm, as a plan names it: `farm:NAME`, or `farm:NAME@ANDROID` to choose the system."""

import re
from dataclasses import dataclass

from execubench.common.text import slug
from execubench.devices.phones import Phone, find_phones
from execubench.errors import ExecubenchError

# Mid-range phones are taken to need three times as long as those with a fast core.
SLOW_FACTOR = 3
FAST_FROM_MHZ = 3000
DOLLARS_PER_MINUTE = 0.17


@dataclass(frozen=True)
class FarmPhone:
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
