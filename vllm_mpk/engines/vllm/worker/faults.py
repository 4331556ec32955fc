"""Names a time-out that vLLM meets while it waits for a step's output."""

import functools
from typing import Any

from vllm_mpk.runtime.decoder import Decoder, naming_faults


def name_faults_of(output: Any, decoder: Decoder) -> None:
    """For a step's pending output. A method set on the instance would make a reference cycle,
    and keep the step's tensors until a collection."""
    output.__class__, output.mpk_decoder = _naming(output.__class__), decoder


@functools.cache
def _naming(base: Any) -> type:
    def get_output(self: Any) -> Any:
        with naming_faults(self.mpk_decoder):
            return base.get_output(self)

    return type(base.__name__, (base,), {"get_output": get_output})
