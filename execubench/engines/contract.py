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
    """In words. A server that does not answer at all is an error, and is not taken for one without the contract."""
    try:
        offered = client.capabilities()
    except ServerError as error:
        if error.http_status is None:
            raise
        return str(error)
    lacking = ["contract 1"] * (offered.get("contract") != 1)
    lacking += [feature for feature in REQUIRED_FEATURES if feature not in offered.get("features", [])]
    return f"it does not offer {', '.join(lacking)}" if lacking else None
