import pytest
from hypothesis import given
from hypothesis import strategies as st

from execubench.analysis.parse import is_degenerate
from execubench.engines.timing import derive
from execubench.schemas.protocol import Protocol
from execubench.schemas.request import Exchange


def speeds(source, prefill_ms, decode_ms, sampled=21, wall_error_ms=0):
    first = 1000 + prefill_ms
    end = 1000 + prefill_ms + decode_ms
    stats = {
        "runner_stats": {
            "inference_start_ms": 1000,
            "prompt_eval_end_ms": first,
            "inference_end_ms": end + wall_error_ms,
        },
        "monotonic": {"call_start_ns": 10**9, "first_sampled_token_ns": first * 10**6, "call_end_ns": end * 10**6},
    }
    counts = {"prompt_tokens": 130, "cached_tokens": 30, "sampled_tokens": sampled, "max_tokens": 64}
    exchange = Exchange(status="ok", reuse_cache=True, started_ns=0, ended_ns=10**10, engine_stats=stats, **counts)
    derived = derive(exchange, source, Protocol())
    return derived.ttft_ms, derived.prefill_tps, derived.decode_tps


def test_cached_tokens_and_the_first_token_are_left_out_of_the_rates():
    assert speeds("native_monotonic", 200, 400) == speeds("runner_wall_clock", 200, 400) == (200, 500, 50)


def test_only_a_millisecond_clock_has_the_null_rules():
    assert speeds("runner_wall_clock", 49, 249) == (49, None, None)
    assert speeds("runner_wall_clock", 50, 250, sampled=17) == (50, 2000, 64)
    assert speeds("runner_wall_clock", 50, 250, sampled=16) == (50, 2000, None)
    assert speeds("native_monotonic", 10, 10, sampled=2) == (10, 10_000, 100)
    assert speeds("native_monotonic", 10, 0, sampled=1) == (10, 10_000, None)


@pytest.mark.parametrize(
    ("error_ms", "gives_speed"), [(15, True), (-15, True), (16, False), (-16, False), (-5000, False)]
)
def test_clocks_may_differ_by_5_ms_and_1_percent(error_ms, gives_speed):
    assert any(speeds("native_monotonic", 200, 1000, wall_error_ms=error_ms)) == gives_speed


@given(st.text(max_size=50), st.text(min_size=1, max_size=200), st.integers(0, 200))
def test_a_loop_is_degenerate_wherever_the_cap_cuts_it(start, passage, cut):
    assert is_degenerate(start + passage * max(3, 120 // len(passage) + 1) + passage[:cut])


def test_prose_and_short_repeats_are_not_degenerate():
    assert not is_degenerate(" ".join(f"Step {n}: add {n} to the total." for n in range(50)))
    assert not is_degenerate("Ha ha ha ha ha!")
    assert not is_degenerate("")
