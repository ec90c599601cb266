"""What a server must offer to count as speaking the benchmark contract."""

from execubench.engines.client import ServerClient, ServerError

REQUIRED_FEATURES = (
    "cache_off",
    "native_max_new_tokens",
    "capacity_guard",
    "raw_runner_stats",
    "native_monotonic",
    "prompt_echo",
)


def lacking_of_contract(client: ServerClient) -> str | None:
    """Say in words what a server lacks of the contract. One that does not answer at all is an error instead."""
    try:
        offered = client.capabilities()
    except ServerError as error:
        if error.http_status is None:
            raise
        return str(error)
    lacking = [] if offered.get("contract") == 1 else ["contract 1"]
    lacking += [feature for feature in REQUIRED_FEATURES if feature not in offered.get("features", [])]
    return f"it does not offer {', '.join(lacking)}" if lacking else None
