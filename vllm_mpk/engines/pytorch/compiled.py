"""What `vllm_mpk.compile` returns."""

import threading
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from vllm_mpk.engines.pytorch import arguments
from vllm_mpk.engines.pytorch.loop import Loop
from vllm_mpk.engines.pytorch.models import CausalLm, Model, OwnDecoder
from vllm_mpk.engines.pytorch.runner import Batch, Runner
from vllm_mpk.engines.pytorch.snapshot import Snapshot
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.runtime.decoder import naming_faults

if TYPE_CHECKING:
    from vllm_mpk.engines.pytorch.explanation import Explanation


class CompiledDecoder:
    """It follows the model: each call decodes with the model as it is when the call starts."""

    def __init__(self, model: nn.Module, pack_weights: bool = False) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"compile takes a torch.nn.Module, not {type(model).__name__}")
        if not isinstance(pack_weights, bool):
            raise TypeError(f"pack_weights must be True or False, not {pack_weights!r}")
        is_transformers = isinstance(model, PreTrainedModel)
        self._model: Model = CausalLm(model) if is_transformers else OwnDecoder(model)
        self._model.require_supported()
        self._snapshot = Snapshot(self._model)
        if pack_weights:
            self._snapshot.pack()
        self._runner = Runner(self._model, self._snapshot)
        self._lock = threading.RLock()  # It keeps the snapshot and the runner a pair.

    def generate(self, inputs: torch.Tensor | None = None, **options: Any) -> Any:
        """Works like transformers' `generate`, for greedy decoding and sampling.

        Raises:
            UnsupportedError: It names an argument or setting that `generate` does not follow, or a
                change to the model that cannot be compiled.
        """
        generative = self._model.generative
        passed_on = arguments.accepted(options, generative.generation_config)
        arguments.require_token_ids(options.get("input_ids") if inputs is None else inputs)
        snapshot, runner = self._follow()

        # transformers prepares the settings, processors and criteria, and leaves the loop to this.
        def decode(_: Any, input_ids: torch.Tensor, **prepared: Any) -> Any:
            plan = arguments.Plan.of(input_ids, options, **prepared)
            batch = Batch(runner, snapshot, [len(x) + plan.new_tokens - 1 for x in plan.prompts])
            try:
                self._prefill(batch, plan.prompts)
                return Loop(batch, plan).run()
            finally:
                batch.release()

        with naming_faults(runner.decoder):
            return generative.generate(inputs, custom_generate=decode, **passed_on)

    def explain(self) -> "Explanation":
        """Describes the program's operators, tasks and events. Print it, or `draw` a layer."""
        # matplotlib takes long to import, and most callers never draw.
        from vllm_mpk.engines.pytorch.explanation import Explanation

        _, runner = self._follow()
        return Explanation(runner.decoder, runner.check_errors)

    def _follow(self) -> tuple[Snapshot, Runner]:
        """If the changed model is refused, the old program stays, for when the change is undone."""
        with self._lock:
            self._model.require_supported()
            if changes := self._snapshot.watch.changes():
                try:
                    snapshot = Snapshot(self._model)
                    if self._snapshot.packed:
                        snapshot.pack(self._snapshot)
                    if snapshot.program != self._snapshot.program:
                        self._runner = Runner(self._model, snapshot)
                except UnsupportedError as error:
                    raise UnsupportedError(
                        f"{changes[0].path} has changed, and the model no longer compiles: {error}"
                    ) from error
                self._snapshot = snapshot
            self._snapshot.refresh_copies()
            return self._snapshot, self._runner

    def _prefill(self, batch: Batch, prompts: list[torch.Tensor]) -> None:
        """A prompt's last token is left to the first decode step, which then samples from it."""
        snapshot, tokens = batch.snapshot, torch.cat(prompts)
        if tokens.min() < 0 or tokens.max() >= snapshot.vocabulary:
            raise ValueError(
                f"input_ids has tokens outside the vocabulary of {snapshot.vocabulary}"
            )
        snapshot.require_positions(max(map(len, prompts)))
        # Attention is causal, so padding on the right needs no mask, and no step reads its KV.
        ids = pad_sequence([prompt[:-1] for prompt in prompts], batch_first=True)
        if ids.numel():
            kv = self._model.prefill(self._model.module, ids.to(snapshot.graph.device)).kv
            batch.write_prompts(list(map(len, prompts)), kv)
