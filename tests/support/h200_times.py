"""Qwen3-8B's steps with prompt tokens, as a server on an H200 timed them."""

from vllm_mpk.serving.path_timing import Timing
from vllm_mpk.serving.prefill_routing import PrefillRouting
from vllm_mpk.serving.step_costs import StepCosts

# By tokens and context, these are the megakernel's and stock's milliseconds. The megakernel's at
# 1,024 positions are from runs of the kernel alone, and stock's there are its usual time.
_LONE = {
    2: {256: (4.50, 8.32), 1024: (4.6, 9), 4096: (4.63, 8.01), 32768: (5.58, 10.40)},
    17: {256: (4.55, 8.69), 1024: (5.0, 9), 4096: (5.69, 9.20), 32768: (9.48, 9.93)},
    32: {256: (4.65, 7.64), 1024: (5.2, 9), 4096: (5.68, 11.43), 32768: (11.08, 9.68)},
    64: {256: (5.06, 7.96), 1024: (6.1, 9), 4096: (7.30, 10.38), 32768: (18.21, 11.00)},
    65: {256: (5.58, 9.40), 1024: (6.7, 9), 4096: (8.00, 10.13), 32768: (19.90, 8.15)},
    128: {256: (6.29, 8.07), 1024: (8.4, 9), 4096: (10.78, 10.80), 32768: (32.60, 8.41)},
}
_CROWDED = {
    2: {256: (4.49, 9.68), 4096: (4.64, 8.83), 32768: (5.57, 7.84)},
    17: {256: (4.64, 7.49), 4096: (6.81, 8.81), 6192: (8.02, 7.34)},
    32: {256: (4.96, 7.68), 3195: (8.23, 7.85)},
    64: {256: (5.75, 8.22), 1572: (8.85, 7.60)},
    65: {256: (6.25, 8.23), 1548: (9.43, 9.05)},
    128: {256: (7.67, 9.27), 780: (9.88, 9.90)},
}


def _timings(table):
    return [Timing(tokens, x, *ms) for tokens, own in table.items() for x, ms in own.items()]


ROUTING = PrefillRouting(128, _timings(_LONE), _timings(_CROWDED), {x: x - 2 for x in _CROWDED})
# Stock is bound by its host up to about 350 tokens, and has no CUDA graph past 512.
STOCK = StepCosts((16, 256, 384, 512, 513), (8.5, 8.5, 9.8, 12.8, 26.7), 3.5e-5, 5.7e-7, host_ms=8)
