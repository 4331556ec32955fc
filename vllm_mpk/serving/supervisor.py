"""Holds one engine process's decoders and its switch, declines what cannot serve, and counts."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from logging import WARNING, Logger, LoggerAdapter
from typing import Any

import torch

from vllm_mpk import _C
from vllm_mpk.errors import KernelTimeoutError, UnsupportedError, first_line
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.serving.path_choice import Batch
from vllm_mpk.serving.path_timing import PathTimings
from vllm_mpk.serving.prefill_routing import PrefillRouting
from vllm_mpk.serving.start_up.phases import Phases
from vllm_mpk.serving.step_clock import StepClock
from vllm_mpk.targets.gpus import Gpu


@functools.cache
def device_name(device: torch.device) -> str:
    return gpu.name if (gpu := Gpu.at(device)) else device.type


@dataclass
class Supervisor:
    engine: str
    logger: Logger | LoggerAdapter[Any]
    refusal: Callable[[UnsupportedError], Exception] | None  # With None, stock serves instead.
    # This takes a process's own cause to decline, and returns the one that all of its peers give.
    agree: Callable[[str | None], str | None] = lambda cause: cause
    untested: str | None = None  # It says that the engine's release is untested, if so.
    is_optional: bool = False  # It has only some of the steps, and the server can do without it.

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
    phases: Phases = field(default_factory=Phases)
    program: dict[str, Any] = field(default_factory=dict)  # Start-up leaves its figures here.
    _configured: bool = field(init=False)  # The last unconditional flip put the switch here.
    _flips: int = 0  # This counts accepted flips, including those that changed nothing.
    _fallbacks: Counter[str] = field(default_factory=Counter)
    _stock_steps: Counter[str] = field(default_factory=Counter)
    _engine_sampled: Counter[str] = field(default_factory=Counter)
    _prefilled: Counter[str] = field(default_factory=Counter)
    # Another thread may add to these.
    _accepted: Counter[str | None] = field(default_factory=Counter)
    _engine_accepted: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._configured = self.enabled

    def declining(self) -> AbstractContextManager[None]:
        """Turns an UnsupportedError in the block into a refusal, or into serving on stock.

        If one process declines, all do. So all must enter each block, and a block that needs its
        peers midway must not decline before that.
        """

        def decline(cause: str) -> None:
            if self.refusal:
                raise self.refusal(UnsupportedError(cause))
            self.logger.warning(
                "Serving on stock %s, without the megakernel: %s.", self.engine, cause
            )
            self.declined, self.enabled, self.program = cause, False, {}
            self.decoder = self.rounds = self.prefill = self.adapted = None

        return self._declining_by(decline, self.is_optional)

    def declining_rounds(self) -> AbstractContextManager[None]:
        """An UnsupportedError in the block leaves the megakernel with verification only."""

        def decline(cause: str) -> None:
            self.logger.info(
                "The megakernel verifies drafts, and %s accepts and drafts: %s.", self.engine, cause
            )
            self.rounds = None
            self.program["speculation"].update(verification_only=cause, round=None)

        return self._declining_by(decline, is_optional=False)

    def declining_prefill(self, level: int = WARNING) -> AbstractContextManager[None]:
        """A failure in the block leaves every step with prompt tokens to stock."""

        def decline(cause: str) -> None:
            self.logger.log(level, "Steps with prompt tokens run on stock: %s.", cause)
            self.drop_prefill(cause)

        return self._declining_by(decline, is_optional=True)

    def drop_prefill(self, cause: str) -> None:
        self.prefill = self.prefill_routing = None
        self.program["prefill"] = {"declined": cause}

    @contextmanager
    def _declining_by(self, decline: Callable[[str], None], is_optional: bool) -> Iterator[None]:
        """No failure of an optional part stops a start, but for a time-out, which ruins CUDA."""
        cause = None
        try:
            yield
        except UnsupportedError as error:
            cause = first_line(error) if is_optional else str(error)
        except Exception as error:
            # On an untested release, any failure of the plugin means that a hook has changed.
            if not (is_optional or self.untested) or isinstance(error, KernelTimeoutError):
                raise
            self.logger.debug("The plugin failed.", exc_info=True)
            cause = f"the plugin failed with {type(error).__name__} ({first_line(error)})"
            if self.untested:
                cause = f"{self.untested}, and the plugin failed on it with {error!r}"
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
            self.program["copied_bytes"] = dict(sizes)

    def note_speculation(self, method: str, drafts: int, verification_only: str) -> None:
        """Takes the place of `compile_rounds`, in an engine that never gets whole rounds."""
        speculation = {"method": method, "drafts": drafts, "verification_only": verification_only}
        self.program["speculation"] = {**speculation, "round": None}

    @property
    def decoders(self) -> list[Decoder]:
        own = [x for x in (self.decoder, self.rounds, self.prefill) if x]
        return own + (self.adapted.decoders if self.adapted else [])

    @property
    def max_tokens(self) -> int:
        """A decode step with more tokens runs on stock."""
        return min((x.max_rows for x in (self.decoder, self.rounds) if x), default=_C.MAX_ROWS)

    def admit_adapted(self) -> None:
        """Call it once all timing is done. Only from here on may a step with an adapter be ours."""
        assert self.adapted is not None
        rows = self.adapted.decoder.max_rows if self.adapted.decoder else 0
        self.timings.adapted, self.timings.adapted_rows = self.adapted.timings, rows
        verdict = {"declined": self.adapted.declined, "max_tokens": rows}
        self.program["lora"] = verdict | self.adapted.program

    def log_start_up(self) -> None:
        if self.decoder:
            self.logger.info("The megakernel added %s to this start.", self.phases)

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
            "device": device_name(device),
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
            "start_up": self.phases.status(),
            "program": self.program,
        }
