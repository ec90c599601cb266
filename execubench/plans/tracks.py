"""A plan's tracks, each as a plan of its own."""

from execubench.schemas.plan import Plan, Track

WHOLE = Track(name="all")


def tracks_of(plan: Plan) -> list[tuple[Track, Plan]]:
    return [(track, _plan_of(track, plan)) for track in plan.tracks or [WHOLE]]


def all_devices(plan: Plan) -> list[str]:
    return list(dict.fromkeys(device for _, each in tracks_of(plan) for device in each.devices))


def _plan_of(track: Track, plan: Plan) -> Plan:
    own = {key: value for key in ("models", "workloads", "devices", "replicates") if (value := getattr(track, key))}
    changed = track.protocol.model_dump(exclude_defaults=True) if track.protocol else {}
    return plan.model_copy(update={**own, "protocol": plan.protocol.model_copy(update=changed), "tracks": []})
