"""Flows whose outcome reaches their caller even if Prefect's server dies or stops while they run."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from prefect import Flow
from prefect.context import SyncClientContext
from prefect.runtime import flow_run
from prefect.states import Failed

from execubench.common.locks import in_use
from execubench.errors import ExecubenchError, GateError, UndecidedError
from execubench.options import spell_as
from execubench.tasks.forms import form_fields, is_from_a_form, label_earlier_cards, set_up_run_log
from execubench.tasks.prefect_api import if_reachable, server_answers

log = logging.getLogger(__name__)

STATE_NAMES = {GateError.exit_code: "Did not pass", UndecidedError.exit_code: "Undecided"}

P = ParamSpec("P")
R = TypeVar("R")


@dataclass
class _Call:
    """How a flow's function ended, for the caller on the other side of Prefect's engine."""

    has_begun: bool = False
    result: Any = None
    error: BaseException | None = None


_current_call: ContextVar[_Call] = ContextVar("current_call")


class _ServerLostError(ExecubenchError):
    """Ends a request to Prefect's server, and is no error that Prefect retries."""


class _ResilientFlow(Flow[P, R]):
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        run_in_engine: Callable[..., Any] = super().__call__
        call = _Call()
        token = _current_call.set(call)
        try:
            with _failing_fast():
                return run_in_engine(*arguments, **keywords)
        except _ServerLostError:
            if not call.has_begun:
                raise
        finally:
            _current_call.reset(token)
        log.warning("Prefect's server does not answer, so its history lacks this run. No result depends on it.")
        if call.error:
            raise call.error
        return call.result


@contextmanager
def _failing_fast() -> Iterator[None]:
    """Give the engine a client that asks whether the server is there before each attempt at a request.

    Without a server, the engine would try for minutes to record the flow's final state.
    """
    is_outermost = SyncClientContext.get() is None
    with SyncClientContext.get_or_create() as context:
        if is_outermost and (http := getattr(context.client, "_client", None)):
            http.event_hooks["request"].append(_require_server)
        yield


def _require_server(_request: object) -> None:
    if not server_answers():
        raise _ServerLostError("Prefect's server has stopped answering. Run again.")


@contextmanager
def _shown_as_alive() -> Iterator[None]:
    """Keep a start of `execubench ui` from taking the flow run for stranded."""
    with in_use(f"flow-run-{flow_run.get_id() or os.getpid()}"):
        yield


def resilient_flow(**options: Any) -> Callable[[Callable[P, R]], Flow[P, R]]:
    """Make a flow as ``prefect.flow`` does, with no persisted result."""

    def decorate(function: Callable[P, R]) -> Flow[P, R]:
        @wraps(function)
        @_shown_as_alive()
        def remembered(*arguments: P.args, **keywords: P.kwargs) -> R:
            call = _current_call.get(None)
            if call is None and not is_from_a_form():
                return function(*arguments, **keywords)
            if call is None:  # A worker runs it.
                set_up_run_log()
                if not flow_run.get_parent_flow_run_id():
                    spell_as(form_fields(flow_run.get_parameters()))
                if flow_run.get_run_count() > 1:
                    if_reachable(label_earlier_cards)
                try:
                    return function(*arguments, **keywords)
                except ExecubenchError as error:  # Its words say all, so the log gets no traceback.
                    log.error("%s", error)
                    return cast(R, Failed(name=STATE_NAMES.get(error.exit_code, "Failed"), message=str(error)))
            call.has_begun = True
            try:
                call.result = function(*arguments, **keywords)
            except BaseException as error:
                call.error = error
                raise
            return cast(R, call.result)

        return _ResilientFlow(remembered, persist_result=False, **options)

    return decorate


def run_as_flow(name: str, chain: Callable[[], R]) -> R:
    """Run a chain of tasks as a flow with no parameters, so that Prefect keeps no ARN, which holds the account."""

    @resilient_flow(name=name, flow_run_name=name)
    def without_parameters() -> R:
        return chain()

    return without_parameters()
