"""Give every Triton autotuner a cache of its own for the length of a check."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from helpers.runtime import machine

SET_BY_TUNING = ("best_config", "configs_timings", "bench_time", "do_bench")


class TuningCaches:
    """The caches that autotuners see in place of their own, which are read and never written."""

    def __init__(self) -> None:
        self._cold = False
        self._caches: dict[Any, dict[Any, Any]] = {}
        self._attributes: dict[Any, dict[str, Any]] = {}

    @contextmanager
    def cold(self) -> Iterator[None]:
        """Make every autotuner tune again. Later calls get the configs that the caller's would."""
        self._caches.clear()
        self._cold = True
        try:
            yield
        finally:
            self._cold = False
            for tuner, cache in self._caches.items():
                cache.update(vars(tuner)["cache"])

    def get(self, tuner: Any) -> dict[Any, Any]:
        import triton

        own = vars(tuner)
        if tuner not in self._attributes:
            self._attributes[tuner] = {name: own[name] for name in SET_BY_TUNING if name in own}
            if triton.knobs.runtime.interpret and tuner._do_bench is None:
                own.setdefault("do_bench", _run_once)
        if tuner not in self._caches:
            self._caches[tuner] = {} if self._cold else dict(own["cache"])
        return self._caches[tuner]

    def set(self, tuner: Any, cache: dict[Any, Any]) -> None:
        vars(tuner).setdefault("cache", cache)  # an autotuner that is made during the check
        self._caches[tuner] = dict(cache)

    def restore(self) -> None:
        for tuner, attributes in self._attributes.items():
            for name in SET_BY_TUNING:
                vars(tuner).pop(name, None)
            vars(tuner).update(attributes)


@contextmanager
def private_tuning_caches() -> Iterator[TuningCaches]:
    """Swap the caches of all autotuners, however they are reached, and turn off the one on disk."""
    caches = TuningCaches()
    with ExitStack() as stack:
        if machine.has("triton"):
            from triton.runtime import Autotuner

            # A property of the class takes precedence over each instance's attribute.
            for name, stand_in in [
                ("cache", property(caches.get, caches.set)),
                ("cache_results", property(lambda tuner: False, _set_cache_results)),
            ]:
                stack.enter_context(patch.object(Autotuner, name, stand_in, create=True))
            stack.callback(caches.restore)
        yield caches


def _set_cache_results(tuner: Any, value: bool) -> None:
    vars(tuner)["cache_results"] = value


def _run_once(launch: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
    """Stand in for Triton's timer, which needs a GPU. All configs tie, so the first is chosen."""
    launch()
    return [1.0] * len(quantiles)
