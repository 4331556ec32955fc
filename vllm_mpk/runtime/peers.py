"""The other ranks of a tensor-parallel model, as far as a decoder needs to know them."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import distributed

T = TypeVar("T")


class Peers(ABC):
    @abstractmethod
    def gather(self, value: T) -> list[T]:
        """Every rank's value, in their order. It waits until all have called it."""

    def pause(self, is_waiting: bool) -> None:
        """The reference executor calls it between tasks, and between polls of a peer."""
        if is_waiting:
            time.sleep(1e-3)


@dataclass
class GroupPeers(Peers):
    """The members of one of torch's process groups."""

    group: Any

    def gather(self, value: T) -> list[T]:
        values = [value] * distributed.get_world_size(self.group)
        distributed.all_gather_object(values, value, self.group)
        return values
