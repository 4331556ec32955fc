"""Compiles, checks, times or declines the megakernel in one engine process, and counts."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field, replace
from logging import INFO, WARNING, Logger, LoggerAdapter
from typing import Any

import torch

from vllm_mpk import _C
from vllm_mpk.compiler.tuning import untuned
from vllm_mpk.errors import KernelTimeoutError, UnsupportedError
from vllm_mpk.ir.graph import Graph
from vllm_mpk.runtime.decoder import Decoder, LayerCache, naming_faults
from vllm_mpk.runtime.executor import StepInputs
from vllm_mpk.runtime.startup_check import (
    CheckedState,
    Noise,
    Results,
    measure_noise,
    require_same_result,
    run_check,
)
from vllm_mpk.serving.path_choice import Batch
from vllm_mpk.serving.path_timing import (
    WIDE_BUDGET_SECONDS,
    PathTimings,
    Timing,
    load_timings,
    measure,
    store_timings,
)
from vllm_mpk.serving.prefill_routing import BUDGET_SECONDS, PrefillRouting
from vllm_mpk.serving.step_clock import StepClock
from vllm_mpk.targets.gpus import Gpu, warn_once_if_untested

# These are shapes of step, and what times one of them on both paths.
TimedShapes = tuple[list[tuple[int, int]], Callable[[int, int], Timing]]


@functools.cache
def _name_of(device: torch.device) -> str:
    return gpu.name if (gpu := Gpu.at(device)) else device.type


class _AboutAdapters(LoggerAdapter[Any]):
    def process(self, msg: Any, kwargs: Any) -> Any:
        return f"Steps with LoRA adapters: {msg}", kwargs


@dataclass
class Supervisor:
    engine: str
    logger: Logger | LoggerAdapter[Any]
    refusal: Callable[[UnsupportedError], Exception] | None  # With None, stock serves instead.
    # This takes a process's own cause to decline, and returns the one that all of its peers give.
    agree: Callable[[str | None], str | None] = lambda cause: cause
    untested: str | None = None  # It says that the engine's release is untested, if so.

    decoder: Decoder | None = None
    rounds: Decoder | None = None  # It runs whole speculative rounds, where `decoder` verifies.
    prefill: Decoder | None = None  # It runs the steps that have prompt tokens.
    prefill_routing: PrefillRouting | None = None  # It is set once that has passed its check.
    # It has the decoder of the steps with LoRA adapters. If it declines, only those go to stock.
    adapted: "Supervisor | None" = None
    timings: PathTimings = field(default_factory=PathTimings)
    declined: str | None = None
    enabled: bool = True
    clock: StepClock = field(default_factory=StepClock)
    _configured: bool = field(init=False)  # The last unconditional flip put the switch here.
    _flips: int = 0  # This counts accepted flips, including those that changed nothing.
    _program: dict[str, Any] = field(default_factory=dict)
    _fallbacks: Counter[str] = field(default_factory=Counter)
    _stock_steps: Counter[str] = field(default_factory=Counter)
    _engine_sampled: Counter[str] = field(default_factory=Counter)
    _prefilled: Counter[str] = field(default_factory=Counter)
    # Another thread may add to these.
    _accepted: Counter[str | None] = field(default_factory=Counter)
    _engine_accepted: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._configured = self.enabled

    @contextmanager
    def declining(self) -> Iterator[None]:
        """Turns an UnsupportedError in the block into a refusal, or into serving on stock.

        If one process declines, all do. So all must enter each block, and a block that needs its
        peers midway must not decline before that.
        """
        cause = None
        try:
            yield
        except UnsupportedError as error:
            cause = str(error)
        except Exception as error:
            # On an untested release, any failure of the plugin means that a hook has changed.
            if not self.untested or isinstance(error, KernelTimeoutError):
                raise
            self.logger.debug("The plugin failed on an untested release.", exc_info=True)
            cause = f"{self.untested}, and the plugin failed on it with {error!r}"
        if not (cause := self.agree(cause)):
            return
        if self.refusal:
            raise self.refusal(UnsupportedError(cause))
        self.logger.warning("Serving on stock %s, without the megakernel: %s.", self.engine, cause)
        self.declined, self.enabled, self._program = cause, False, {}
        self.decoder = self.rounds = self.prefill = self.adapted = None

    def declining_rounds(self) -> AbstractContextManager[None]:
        """An UnsupportedError in the block leaves the megakernel with verification only."""

        def decline(cause: str) -> None:
            self.logger.info(
                "The megakernel verifies drafts, and %s accepts and drafts: %s.", self.engine, cause
            )
            self.rounds = None
            self._program["speculation"].update(verification_only=cause, round=None)

        return self._declining_by(decline)

    def declining_prefill(self, level: int = INFO) -> AbstractContextManager[None]:
        """An UnsupportedError in the block leaves every step with prompt tokens to stock."""

        def decline(cause: str) -> None:
            self.logger.log(level, "Steps with prompt tokens run on stock: %s.", cause)
            self.prefill = self.prefill_routing = None
            self._program["prefill"] = {"declined": cause}

        return self._declining_by(decline)

    @contextmanager
    def _declining_by(self, decline: Callable[[str], None]) -> Iterator[None]:
        cause = None
        try:
            yield
        except UnsupportedError as error:
            cause = str(error)
        if cause := self.agree(cause):
            decline(cause)

    def withdraw(self, cause: str | None) -> None:
        """Leaves all later steps to stock, if any process has a cause. All must call it."""
        if cause := self.agree(cause):
            self.logger.error("Serving on stock %s from now on: %s.", self.engine, cause)
            self.declined, self.enabled = cause, False

    def note_copies(self, sizes: Mapping[str, int]) -> None:
        """Takes the bytes of each kind of copy of the weights, for the status."""
        if sizes:
            self._program["copied_bytes"] = dict(sizes)

    def note_speculation(self, method: str, drafts: int, verification_only: str) -> None:
        """Takes the place of `compile_rounds`, in an engine that never gets whole rounds."""
        speculation = {"method": method, "drafts": drafts, "verification_only": verification_only}
        self._program["speculation"] = {**speculation, "round": None}

    @property
    def decoders(self) -> list[Decoder]:
        own = [x for x in (self.decoder, self.rounds, self.prefill) if x]
        return own + (self.adapted.decoders if self.adapted else [])

    @property
    def max_tokens(self) -> int:
        """A decode step with more tokens runs on stock."""
        return min((x.max_rows for x in (self.decoder, self.rounds) if x), default=_C.MAX_ROWS)

    def compile(self, trace: Callable[[], Graph], spare_sms: int = 0) -> None:
        """Call it before the engine sizes its KV cache from the memory that is left."""
        if self.declined:
            return
        with self.declining():
            self.decoder, self._program = self._compiled("the decode step", trace, spare_sms)
            if self.decoder.backend == "reference":
                self.logger.warning("No GPU: the reference executor shows correctness, not speed.")
            if self.decoder.graph.rank.index == 0:
                warn_once_if_untested(Gpu.at(self.decoder.graph.device), self.logger)

    def compile_rounds(self, method: str, drafts: int, trace: Callable[[], Graph]) -> None:
        """Call it right after `compile`, if the engine has a drafter."""
        speculation = {"method": method, "drafts": drafts, "verification_only": None}
        self._program["speculation"] = speculation
        with self.declining_rounds():
            self.rounds, speculation["round"] = self._compiled("a speculative round", trace)

    def compile_prefill(self, graph: Callable[[], Graph]) -> None:
        """Call it after `compile`, if the engine can launch steps with prompt tokens."""
        with self.declining_prefill():
            self.prefill, figures = self._compiled("a step with prompt tokens", graph)
            self._program["prefill"] = {"declined": None, **figures}

    def compile_adapted(self, with_slots: Callable[[Graph], Graph], spare_sms: int) -> None:
        """Call it after `compile`, if the engine takes LoRA adapters."""
        assert self.decoder is not None
        self.adapted = Supervisor(self.engine, _AboutAdapters(self.logger), None, self.agree)
        self.adapted.compile(functools.partial(with_slots, self.decoder.graph), spare_sms)

    def start_adapted(self, check_and_time: Callable[["Supervisor"], None]) -> None:
        """Call it after `time_paths`. Only from here on may a step with an adapter be ours."""
        assert self.adapted is not None
        if self.adapted.decoder:
            check_and_time(self.adapted)
        rows = self.adapted.decoder.max_rows if self.adapted.decoder else 0
        self.timings = PathTimings(self.timings.timings, self.adapted.timings, rows)
        verdict = {"declined": self.adapted.declined, "max_tokens": rows}
        self._program["lora"] = verdict | self.adapted._program

    def _compiled(
        self, name: str, trace: Callable[[], Graph], spare_sms: int = 0
    ) -> tuple[Decoder, Any]:
        """Returns the decoder, and its figures for the status."""
        started = time.monotonic()
        decoder = Decoder(trace(), spare_sms=spare_sms)
        program = decoder.executors[0].program
        figures = {
            **program.size,
            "max_tokens": decoder.max_rows,
            "kernels": decoder.kernels,
            "compile_seconds": round(time.monotonic() - started, 1),
            "tuning": program.tuning.changes_from(untuned(decoder.graph)),
        }
        self.logger.info(
            "Compiled %(name)s for the %(backend)s executor in %(compile_seconds)s s: "
            "%(operators)d operators, %(tasks)d tasks, %(events)d events, %(sms)d SMs; "
            "%(compiled)d kernels compiled, %(cached)d from the cache.",
            {"name": name, "backend": decoder.backend, **figures, **decoder.kernels},
        )
        return decoder, figures

    def probe(self, probe_layers: Callable[[Graph], float]) -> None:
        """Runs the start-up check's probes of the quantised layers."""
        assert self.decoder is not None
        with self.declining():
            started, error = time.monotonic(), probe_layers(self.decoder.graph)
            self._program["fp8_check"] = {"probes": round(error, 4)}
            self.logger.info(
                "The probes of quantised layers passed in %.1f s. Worst error against stock: %.4f",
                time.monotonic() - started,
                error,
            )

    def check(
        self,
        caches: Mapping[str, LayerCache],
        inputs: StepInputs,
        decode_on_stock: Callable[[Decoder], Results],
        decode_on_megakernel: Callable[[], Results | None] | None = None,
        repeat_on_stock: Callable[[], Results] | None = None,
        check_rounds: Callable[[Decoder, Noise | None], dict[str, float]] | None = None,
        state: CheckedState | None = None,
    ) -> None:
        """Runs the start-up check.

        `decode_on_stock` runs a step that suits the decoder, and leaves its inputs and KV in place.
        `decode_on_megakernel` repeats that step through the engine's hooks, which checks those too.
        `repeat_on_stock` repeats it on stock, which shows the noise of an engine that has FP8.
        `check_rounds` does the same for whole rounds, and returns its worst errors.
        Each of these must start from the same recurrent state, which `state` can restore.
        """
        decoder = self.decoder
        assert decoder is not None
        with self.declining(), naming_faults(decoder):
            stock, noise = decode_on_stock(decoder), None
            if repeat_on_stock:
                stock, noise = measure_noise(caches, inputs, stock, repeat_on_stock, state)
                worst = round(max(x.worst.max().item() for x in noise.values()), 4)
                self._program.setdefault("fp8_check", {})["stock_noise"] = worst
            errors = run_check(decoder, caches, inputs, stock, noise, state)
            self._program["self_check"] = errors
        if self.decoder and decode_on_megakernel:
            with self.declining(), naming_faults(decoder):
                require_same_result(decoder, decode_on_megakernel(), stock, noise)
                decoder.forget()
        if (rounds := self.rounds) and check_rounds:
            with self.declining(), naming_faults(rounds):
                self._program["speculation"]["round"]["self_check"] = check_rounds(rounds, noise)
                rounds.forget()
        if not self.decoder:
            return
        self.logger.info("The start-up check passed. Worst errors against stock: %s", errors)
        if self.untested:
            self.logger.warning(
                "%s. It gets the megakernel's forward pass, with its own scheduler and sampler.",
                self.untested,
            )

    def check_prefill(
        self,
        caches: Mapping[str, LayerCache],
        inputs: StepInputs,
        run_on_stock: Callable[[Decoder], Results],
        run_on_megakernel: Callable[[], Results | None],
        repeat_on_stock: Callable[[], Results] | None,
    ) -> None:
        """Checks steps with prompt tokens as `check` does."""
        decoder = self.prefill
        assert decoder is not None
        with self.declining_prefill(WARNING), naming_faults(decoder):
            stock, noise = run_on_stock(decoder), None
            if repeat_on_stock:
                stock, noise = measure_noise(caches, inputs, stock, repeat_on_stock)
            errors = run_check(decoder, caches, inputs, stock, noise)
        if not self.prefill:
            return
        with self.declining_prefill(WARNING), naming_faults(decoder):
            require_same_result(decoder, run_on_megakernel(), stock, noise)
            decoder.forget()
            self.prefill_routing = PrefillRouting(decoder.max_rows)
            self._program["prefill"]["self_check"] = errors

    def time_prefill(
        self,
        engine_key: Callable[[], dict[str, Any]],
        lone: TimedShapes,
        crowded: TimedShapes,
        from_leader: Callable[[Any], Any],
    ) -> None:
        """Fixes the path of every step with prompt tokens, as `time_paths` does for the others."""
        decoder, routing = self.prefill, self.prefill_routing
        assert decoder is not None and routing is not None
        if not decoder.is_timed:
            return
        started, found = time.monotonic(), {}
        with naming_faults(*self.decoders):
            for kind, (shapes, time_shape) in {"lone": lone, "crowded": crowded}.items():
                key = from_leader({**self._timing_key(engine_key()), "prefill": [kind, shapes]})
                timings = from_leader(load_timings(key)) if shapes else PathTimings()
                if timings is None:
                    timings = measure(shapes, time_shape, from_leader, BUDGET_SECONDS)
                    timings = from_leader(store_timings(key, timings, len(shapes)))
                found[kind] = timings.timings
        for each in self.decoders:
            each.forget()
        self.prefill_routing = replace(routing, lone=found["lone"], crowded=found["crowded"])
        listed = {kind: [x._asdict() for x in timings] for kind, timings in found.items()}
        seconds = round(time.monotonic() - started, 1)
        self._program["prefill"]["routing"] = {"seconds": seconds, **listed}

    def _timing_key(self, engine_key: dict[str, Any]) -> dict[str, Any]:
        decoder = self.decoder
        assert decoder is not None
        return {
            **engine_key,
            "device": _name_of(decoder.graph.device),
            "torch": str(torch.__version__),
            "program": decoder.executors[0].program.size,
            "tuning": asdict(decoder.tuning),
            "kernels": "".join(x.digest for x in self.decoders),
        }

    def time_paths(
        self,
        engine_key: Callable[[], dict[str, Any]],
        shapes: list[tuple[int, int]],
        time_shape: Callable[[int, int], Timing],
        from_leader: Callable[[Any], Any],
    ) -> None:
        """Fixes the path of every shape of step, for as long as this process lives."""
        decoder = self.decoder
        assert decoder is not None
        if not (decoder.is_timed and shapes):
            return
        with self.declining(), naming_faults(*self.decoders):
            started = time.monotonic()
            key = from_leader(self._timing_key(engine_key()))
            cached = from_leader(load_timings(key))
            budget = WIDE_BUDGET_SECONDS if self.max_tokens > _C.MAX_ROWS else None
            self.timings = cached or from_leader(
                store_timings(key, measure(shapes, time_shape, from_leader, budget), len(shapes))
            )
            for each in self.decoders:
                each.forget()
            seconds = round(time.monotonic() - started, 1)
            timings = self.timings.timings
            self._program["routing"] = {
                "cached": bool(cached),
                "seconds": seconds,
                "timings": [timing._asdict() for timing in timings],
            }
            self.logger.info(
                "The megakernel is faster than stock at %d of %d shapes of step (%s).",
                sum(timing.excess_ms <= 0 for timing in timings),
                len(timings),
                "from the cache" if cached else f"timed in {seconds} s",
            )

    def count_stock_step(self, reason: str | None, decoding: int) -> str:
        """`reason` would keep the step on stock if the switch were on. Returns the one counted."""
        if not (reason and self.enabled):
            reason = "unsupported" if self.declined else "disabled"
        self._stock_steps[reason] += 1
        self._fallbacks[reason] += decoding
        return reason

    def count_prefill_step(self, batch: Batch) -> None:
        """As on stock, the token that ends a prompt does not count as decoded."""
        prompt_tokens = batch.tokens - batch.decoding - batch.drafts
        self._prefilled.update(tokens=batch.decoding, prompt_tokens=prompt_tokens, launches=1)
        self.count_engine_sampled("prompt", batch.decoding)

    def count_engine_sampled(self, reason: str, tokens: int) -> None:
        """Adds tokens that the engine's sampler draws from the megakernel's logits."""
        self._engine_sampled[reason] += tokens

    def count_accepted(self, reason: str | None, sampler_reason: str | None, drafts: int) -> None:
        """Adds the drafts that a step accepted: on stock for `reason`, or on the megakernel."""
        self._accepted[reason] += drafts
        if sampler_reason and not reason:
            self._engine_accepted[sampler_reason] += drafts

    def enable(self, enabled: bool, if_flips: int | None = None) -> bool:
        """Returns whether the flip was accepted. With `if_flips` it is a compare-and-set, and
        temporary: the status goes on saying where the switch belongs, as `configured`."""
        if not isinstance(enabled, bool):
            raise TypeError(f"mpk_enable takes True or False, not {enabled!r}")
        if enabled and self.declined:
            raise UnsupportedError(f"the megakernel was declined: {self.declined}")
        if if_flips is None:
            self._configured = enabled
        elif if_flips != self._flips:
            return False
        self.enabled = enabled
        self._flips += 1
        return True

    def status(self, device: torch.device, **counts: Any) -> dict[str, Any]:
        """The engine's adapter counts `tokens`, `launches` and `bursts`."""
        decoder, accepted = self.decoder, dict(self._accepted)
        counts["tokens"] = counts.get("tokens", 0) + accepted.pop(None, 0)
        for name in ("tokens", "prompt_tokens", "launches"):
            counts[name] = counts.get(name, 0) + self._prefilled[name]
        tasks = [x.tasks_run() for x in self.decoders]
        return {
            "enabled": self.enabled,
            "configured": self._configured and not self.declined,
            "flips": self._flips,
            "backend": decoder and decoder.backend,
            "device": _name_of(device),
            "declined": self.declined,
            "forward_only": decoder and self.untested,
            **{"bursts": {}, **counts},
            "tasks": {kind: sum(x[kind] for x in tasks) for kind in ("static", "dynamic")},
            "wide_steps": sum(x.wide_steps() for x in self.decoders),
            "experts": sum(x.experts_read() for x in self.decoders),
            "fallbacks": dict(self._fallbacks + Counter(accepted)),
            "stock_steps": dict(self._stock_steps),
            "engine_sampled": dict(self._engine_sampled + self._engine_accepted.copy()),
            **self.clock.status(),
            "program": self._program,
        }
