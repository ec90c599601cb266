"""A plan's tracks, each as a plan of its own."""

from execubench.schemas.plan import Plan, Track

WHOLE = Track(name="all")


def tracks_of(plan: Plan) -> list[tuple[Track, Plan]]:
    """Return each track with its plan, once for each of the plan's thread counts."""
    return [
        (track, _plan_of(track, plan, threads)) for track in plan.tracks or [WHOLE] for threads in plan.thread_counts
    ]


def all_devices(plan: Plan) -> list[str]:
    return list(dict.fromkeys(device for _, each in tracks_of(plan) for device in each.devices))


def _plan_of(track: Track, plan: Plan, threads: int | None) -> Plan:
    own = {key: value for key in ("models", "workloads", "devices", "replicates") if (value := getattr(track, key))}
    changed = track.protocol.model_dump(exclude_unset=True) if track.protocol else {}
    protocol = plan.protocol.model_copy(update=changed)
    return plan.model_copy(update={**own, "protocol": protocol, "threads": threads, "tracks": []})
