"""Engines by name, and which one runs a plan on a device. A new engine is one module and one line here."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from execubench.errors import ExecubenchError, TransientError, choices_hint
from execubench.options import Option
from execubench.pte.method import vendor_kernels

if TYPE_CHECKING:  # The seam imports this module, and so does `inspect`, which loads no pydantic.
    from execubench.engines.base import Engine, Platform
    from execubench.pte.delegates import QnnTarget
    from execubench.schemas.plan import Plan

# Imported when used, so that a job loads only the engine that it runs.
ENGINES = {
    "builtin": "execubench.engines.builtin.engine:Builtin",
    "aar": "execubench.engines.aar.engine:Aar",
    "python": "execubench.engines.python:PythonWorker",
    "execuserve": "execubench.engines.execuserve.engine:ExecuServe",
    "llama_main": "execubench.engines.runners.programs:LlamaMain",
    "executor_runner": "execubench.engines.runners.programs:ExecutorRunner",
}
# For a plan that names no engine, in order of preference.
ON_A_PHONE = ("aar", "builtin", "execuserve")
HERE = ("builtin", "python")


def find_engine(name: str) -> type[Engine]:
    if name not in ENGINES:
        raise ExecubenchError(f"There is no engine {name!r}. {choices_hint(name, ENGINES)}")
    return cast("type[Engine]", resolve_name(ENGINES[name]))


def all_engines() -> Iterator[type[Engine]]:
    return map(find_engine, ENGINES)


class NoEngineError(ExecubenchError):
    """No engine here can run the model."""


class NoSuchVersionError(ExecubenchError):
    """An engine does not exist in this version of ExecuTorch, so trying again won't help."""


@dataclass(frozen=True)
class EngineChoice:
    engine: Engine
    reason: str
    plan: Plan = field(repr=False)
    platform: Platform
    version: str | None
    fallbacks: Sequence[type[Engine]] = ()
    """For models that the engine can't run. They are opened only then, which may take minutes."""
    blocker: str | None = None
    """Why the preferred engine can't be had just now. No minutes may be paid for the one that stands in."""
    lacks_version: bool = False
    """The preferred engine does not exist in this version."""
    _extended: dict[object, EngineChoice] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def backends(self) -> set[str] | None:
        """Those that the engine or a fallback may have. None if only a run can tell."""
        offered = [self.engine.backends, *(each.possible_backends(self.platform) for each in self.fallbacks)]
        offered.append(self.engine.optional_backends(self.platform))
        return None if None in offered else {backend for each in offered for backend in each or ()}

    def for_model(
        self, backends: Collection[str], kernels: Collection[str], npu: QnnTarget | None = None
    ) -> EngineChoice:
        """Return the choice for a model that needs these. It is this one if no fallback has the backends."""
        if wanted := frozenset(backends) & {*self.engine.optional_backends(self.platform)}:
            if (wanted, npu) not in self._extended:
                self._extended[wanted, npu] = self._with_backends(wanted, npu)
            return self._extended[wanted, npu]
        lacking = self.engine.missing_backends(backends) or self.engine.missing_kernels(kernels)
        if not lacking:
            return self
        reason = f"{self.engine.name} lacks {', '.join(lacking)}"
        reason = f"{self.blocker}; {reason}" if self.blocker else reason
        if self.backends is not None and not set(backends) <= self.backends:
            return self
        if vendors := vendor_kernels(self.engine.missing_kernels(kernels)):
            raise NoEngineError(
                f"The model calls {', '.join(vendors)}, which no wheel of ExecuTorch has. Export it with ExecuTorch's "
                f"own operators, or pass a build that has them with {Option.RUNNER}."
            )
        if not self.fallbacks:
            raise NoEngineError(f"The model can't be loaded, since {reason}. Try the ExecuTorch that exported it.")
        try:
            return replace(self._fallback, reason=reason)
        except NoEngineError as error:
            raise NoEngineError(f"The model needs another engine, since {reason}. {error}") from None

    def _with_backends(self, backends: Collection[str], npu: QnnTarget | None) -> EngineChoice:
        try:
            return replace(self, engine=self.engine.with_backends(backends, npu, self.plan, self.platform))
        except NoEngineError:
            raise
        except ExecubenchError as error:
            if self.platform.device and self.fallbacks:
                with suppress(NoEngineError):
                    other = self._fallback.for_model(backends, ())
                    if not other.engine.missing_backends(backends):
                        return replace(other, reason=_ruled_out(type(self.engine), error))
            raise NoEngineError(str(error)) from None

    def without_first(self, reason: str) -> EngineChoice:
        """Return the choice of the next engine."""
        return replace(self._fallback, reason=reason)

    @cached_property
    def _fallback(self) -> EngineChoice:
        return _first_that_opens(self.fallbacks, self.plan, self.platform, self.version)


def choose_engines(plan: Plan, platform: Platform, defaults: Sequence[str] = ()) -> list[EngineChoice]:
    """Return a choice for each ExecuTorch version of the plan. This builds what the engines need."""
    versions: Sequence[str | None] = plan.runtimes or [None]
    named = named_engine(plan)
    if named is None:
        engines = list(map(find_engine, defaults or (ON_A_PHONE if platform.is_phone else HERE)))
        return [_first_that_opens(engines, plan, platform, version) for version in versions]
    for version in versions:
        if obstacle := named.obstacle(plan, platform, version):
            raise ExecubenchError(
                f"The engine {named.name} can't be used: {obstacle}. Choose another with {Option.ENGINE}."
            )
    return [EngineChoice(named.open(plan, platform, each), "as asked", plan, platform, each) for each in versions]


def named_engine(plan: Plan) -> type[Engine] | None:
    """Return the engine that the plan names, by `engine` or by a key such as `apk`. Its other keys must suit it."""
    by_keys = (each for each in all_engines() if each.is_named_by(plan))
    named = find_engine(plan.engine) if plan.engine else next(by_keys, None)
    if named and (unused := _unused_keys(plan, named)):
        raise ExecubenchError(f"The engine {named.name} has no use for {', '.join(unused)}. Leave that out.")
    return named


def _unused_keys(plan: Plan, engine: type[Engine]) -> list[str]:
    """Return the keys of other engines that the plan sets."""
    given = {key for each in all_engines() for key in each.plan_keys if getattr(plan, key)}
    has_app_threads = "app" in plan.thread_counts and not engine.knows_app_threads
    return sorted(given - engine.plan_keys) + ["threads: app"] * has_app_threads


def _first_that_opens(
    engines: Sequence[type[Engine]], plan: Plan, platform: Platform, version: str | None
) -> EngineChoice:
    def obstacle_of(engine: type[Engine]) -> str | None:
        unused = _unused_keys(plan, engine)
        return f"it has no use for {', '.join(unused)}" if unused else engine.obstacle(plan, platform, version)

    problems = []
    blocker = None
    lacks_version = False
    for position, engine in enumerate(engines, 1):
        if obstacle := obstacle_of(engine):
            problems += [_ruled_out(engine, obstacle)] if position < len(engines) else []  # Nobody expects the last.
            continue
        try:
            opened = engine.open(plan, platform, version)
        except ExecubenchError as error:
            is_preferred = engine.name == ON_A_PHONE[0]
            if isinstance(error, TransientError) and not is_preferred:
                raise
            problems.append(_ruled_out(engine, error))
            lacks_version |= isinstance(error, NoSuchVersionError)
            if is_preferred and not lacks_version:
                blocker = problems[-1]
        else:
            fallbacks = [each for each in engines[position:] if not obstacle_of(each)]
            reason = "; ".join(problems) or "the default"
            return EngineChoice(opened, reason, plan, platform, version, fallbacks, blocker, lacks_version)
    advice = (
        f"Pass an APK with {Option.APK}, or your own build of ExecuTorch with {Option.RUNNER}; "
        "docs/engines.md says how."
    )
    raise NoEngineError(". ".join([*problems, advice if platform.is_phone else "docs/engines.md lists the engines."]))


def _ruled_out(engine: type[Engine], cause: object) -> str:
    return f"{engine.name} can't be used: {str(cause).rstrip('.')}"
