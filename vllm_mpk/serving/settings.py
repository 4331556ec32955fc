"""The settings that every engine takes. Each has a flag, as `max_burst` has --mpk-max-burst."""

from dataclasses import dataclass, fields

from vllm_mpk import _C


@dataclass(frozen=True)
class ServingSettings:
    fallback: bool = False
    max_burst: int | None = None
    force: bool = False
    wide: bool = True
    start_disabled: bool = False

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.type is bool):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        cap = self.max_burst
        if cap is not None and (type(cap) is not int or not 1 <= cap <= _C.MAX_BURST):
            raise ValueError(
                f"max_burst (--mpk-max-burst) must be a whole number from 1 to {_C.MAX_BURST}, "
                f"not {cap!r}"
            )
