"""A worker extension. Importing it makes --mpk-max-burst decide a burst's length, not the clock."""

from vllm_mpk.serving import path_choice

path_choice.OVERLAPPED_MARGIN = path_choice.SERIAL_MARGIN = 1e6


class Extension:
    pass
