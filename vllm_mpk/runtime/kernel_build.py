"""A graph's programs and their kernels, as a server, `check` and `build` all come by them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from vllm_mpk.compiler import compile_programs
from vllm_mpk.compiler.program import Program
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.errors import UnsupportedError, first_line
from vllm_mpk.ir.graph import Graph
from vllm_mpk.runtime.build import Cubin, KernelKind, LocalMemoryError
from vllm_mpk.runtime.program_cache import Compiler, stored_or_compiled
from vllm_mpk.targets.target import Target

Cubins = list[dict[KernelKind, Cubin]]  # It has an entry for each program that was built.
Builder = Callable[[Sequence[Program]], Cubins]


def build_nothing(programs: Sequence[Program]) -> Cubins:
    return []


class KernelBuild:
    """The programs are there at once. NVRTC runs in the background, until `wait`."""

    def __init__(
        self,
        graph: Graph,
        sms: int,
        tuning: Tuning,
        target: Target,
        builder: Builder,
        stores_programs: bool = False,
    ) -> None:
        stored: Compiler = partial(stored_or_compiled, compile_programs)
        compiler = stored if stores_programs else compile_programs
        narrow = replace(graph, takes_wide_steps=False)
        self._compile_narrow = partial(compiler, narrow, sms, tuning, target)
        self._builder = builder
        self.wide_failure: str | None = None
        try:
            self.programs = compiler(graph, sms, tuning, target)
        except ValueError as flaw:  # A verifier may reject only the wide form.
            if isinstance(flaw, UnsupportedError) or not graph.takes_wide_steps:
                raise
            self.wide_failure, self.programs = first_line(flaw), self._compile_narrow()
        background = ThreadPoolExecutor(1)
        self._cubins = background.submit(builder, self.programs)
        background.shutdown(wait=False)

    def wait(self) -> Cubins:
        """If a wide kernel cannot be built, `programs` becomes those for up to 32 rows."""
        try:
            return self._cubins.result()
        except (LocalMemoryError, RuntimeError) as error:
            if not self.programs[-1].is_wide:
                raise
            self.wide_failure = first_line(error)
        self.programs = self._compile_narrow()
        return self._builder(self.programs)
