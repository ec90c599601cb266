"""Engines by name, and which one runs a plan on a device. A new engine is one module and one line here."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from execubench.errors import ExecubenchError, TransientError, choices_hint
from execubench.pte.method import vendor_kernels

if TYPE_CHECKING:  # The seam imports this module, and so does `inspect`, which loads no pydantic.
    from execubench.engines.base import Engine, Platform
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
DEFAULTS = ("builtin", "python", "execuserve")


def find_engine(name: str) -> type[Engine]:
    if name not in ENGINES:
        raise ExecubenchError(f"There is no engine {name!r}. {choices_hint(name, ENGINES)}")
    return cast("type[Engine]", resolve_name(ENGINES[name]))


def all_engines() -> Iterator[type[Engine]]:
    return map(find_engine, ENGINES)


class NoEngineError(ExecubenchError):
    """No engine here can run the model."""


@dataclass(frozen=True)
class EngineChoice:
    engine: Engine
    reason: str
    plan: Plan = field(repr=False)
    platform: Platform
    version: str | None
    fallbacks: Sequence[type[Engine]] = ()
    """For models that the engine can't run. They are opened only then, which may take minutes."""

    @property
    def backends(self) -> set[str] | None:
        """Those that the engine or a fallback may have. None if only a run can tell."""
        offered = [self.engine.backends, *(each.possible_backends(self.platform) for each in self.fallbacks)]
        return None if None in offered else {backend for each in offered for backend in each or ()}

    def for_model(self, backends: Collection[str], kernels: Collection[str]) -> EngineChoice:
        """Return the choice for a model that needs these. It is this one if no fallback has the backends."""
        lacking = self.engine.missing_backends(backends) or self.engine.missing_kernels(kernels)
        if not lacking:
            return self
        reason = f"{self.engine.name} lacks {', '.join(lacking)}"
        if self.backends is not None and not set(backends) <= self.backends:
            return self
        if vendors := vendor_kernels(self.engine.missing_kernels(kernels)):
            raise NoEngineError(
                f"The model calls {', '.join(vendors)}, which no wheel of ExecuTorch has. Export it with ExecuTorch's "
                "own operators, or pass a build that has them with --runner."
            )
        if not self.fallbacks:
            raise NoEngineError(f"The model can't be loaded, since {reason}. Try the ExecuTorch that exported it.")
        try:
            return replace(self._fallback, reason=reason)
        except NoEngineError as error:
            raise NoEngineError(f"The model needs another engine, since {reason}. {error}") from None

    def without_first(self, reason: str) -> EngineChoice:
        """Return the choice of the next engine."""
        return replace(self._fallback, reason=reason)

    @cached_property
    def _fallback(self) -> EngineChoice:
        return _first_that_opens(self.fallbacks, self.plan, self.platform, self.version)


def choose_engines(plan: Plan, platform: Platform) -> list[EngineChoice]:
    """Return a choice for each ExecuTorch version of the plan. This builds what the engines need."""
    versions: Sequence[str | None] = plan.runtimes or [None]
    named = named_engine(plan)
    if named is None:
        defaults = [each for each in map(find_engine, DEFAULTS) if not _unused_keys(plan, each)]
        return [_first_that_opens(defaults, plan, platform, version) for version in versions]
    for version in versions:
        if obstacle := named.obstacle(plan, platform, version):
            raise ExecubenchError(f"The engine {named.name} can't be used: {obstacle}. Choose another with --engine.")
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
    return sorted(given - engine.plan_keys)


def _first_that_opens(
    engines: Sequence[type[Engine]], plan: Plan, platform: Platform, version: str | None
) -> EngineChoice:
    obstacles = {engine: engine.obstacle(plan, platform, version) for engine in engines}
    possible = [engine for engine in engines if not obstacles[engine]]
    # The first engine is the one that a user expects, so only its obstacle is worth a word.
    problems = [f"{engine.name} can't be used: {obstacles[engine]}" for engine in engines[:1] if obstacles[engine]]
    for position, engine in enumerate(possible):
        try:
            opened = engine.open(plan, platform, version)
        except TransientError:
            raise
        except ExecubenchError as error:
            problems.append(f"{engine.name} can't be used: {str(error).rstrip('.')}")
        else:
            reason = problems[0] if problems else "the default"
            return EngineChoice(opened, reason, plan, platform, version, possible[position + 1 :])
    advice = "Pass an APK with --apk, or your own build of ExecuTorch with --runner; docs/engines.md says how."
    raise NoEngineError(". ".join([*problems, advice if platform.is_phone else "docs/engines.md lists the engines."]))
