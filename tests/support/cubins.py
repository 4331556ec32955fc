"""A cache of NVRTC's results. Unlike the product's, it keeps the reports, and failed builds."""

import functools
import hashlib
import pickle
from pathlib import Path

from cuda.bindings import nvrtc

from vllm_mpk.runtime import build
from vllm_mpk.runtime.cache import cache_folder, read_sealed, write_sealed
from vllm_mpk.targets import SM90

ROOT = Path(__file__).parents[2]


@functools.cache
def toolchain():
    """Returns a digest of all that a build depends on besides its source and target."""
    digest = hashlib.sha256(repr(nvrtc.nvrtcVersion()).encode())
    files = [path for name in ("csrc", "vllm_mpk") for path in (ROOT / name).rglob("*")]
    for path in [Path(build.__file__), *sorted(x for x in files if x.suffix in (".h", ".cuh"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def cached(compile_kernel):
    def compile_once(source, target=SM90):
        key = hashlib.sha256(repr((toolchain(), source, target)).encode()).hexdigest()
        path = cache_folder() / "reports" / key[:32]
        if not (stored := read_sealed(path)):
            try:
                outcome = compile_kernel(source, target)
            except build.LocalMemoryError as error:
                outcome = error
            write_sealed(path, stored := pickle.dumps(outcome))
        if isinstance(outcome := pickle.loads(stored), Exception):
            raise outcome
        return outcome

    return compile_once
