"""The other ranks of a tensor-parallel model, as far as a decoder needs to know them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import distributed

from vllm_mpk.errors import UnsupportedError

T = TypeVar("T")

DEFAULT_TIMEOUT_SECONDS = 300.0


class Peers(ABC):
    timeout_seconds = DEFAULT_TIMEOUT_SECONDS  # A step waits this long for a late rank.

    @abstractmethod
    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, in rank order. It waits until all have called it."""

    def pause(self, is_waiting: bool) -> None:
        """The reference executor calls it between tasks, and between polls of a peer."""
        if is_waiting:
            time.sleep(1e-3)

    def first_cause(self, own: str | None, member: str = "rank") -> str | None:
        """Gives all ranks the same cause to decline, if any rank has one."""
        causes = self.gather(own)
        if len(set(causes)) == 1:
            return own
        return next(f"on {member} {i}, {cause}" for i, cause in enumerate(causes) if cause)

    @contextmanager
    def declining_together(self) -> Iterator[None]:
        """The block ends in a barrier. If it declines on any rank, all raise the same error."""
        cause = None
        try:
            yield
        except UnsupportedError as error:
            cause = str(error)
        if cause := self.first_cause(cause):
            raise UnsupportedError(cause)


@dataclass
class GroupPeers(Peers):
    """The members of one of torch's process groups."""

    group: Any
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS

    def gather(self, value: T) -> list[T]:
        values = [value] * distributed.get_world_size(self.group)
        distributed.all_gather_object(values, value, self.group)
        return values
