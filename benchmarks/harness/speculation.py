"""A comparison may give both of its engines the same drafter."""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from harness.cases import model

NAMES = {"ngram": "n-gram", "eagle": "EAGLE", "eagle3": "EAGLE-3", "dflash": "DFlash"}
TEXT = Path(__file__).resolve().parents[2] / "LICENSE"  # Real weights continue this text.


@dataclass(frozen=True)
class Speculation:
    method: str
    drafter: str | None
    drafts: int
    # Random drafters are never right, so vLLM is told to accept this many tokens a round. Without
    # it, the weights and the acceptance are real.
    synthetic_length: float | None

    @staticmethod
    def add_flags(parser: ArgumentParser) -> None:
        parser.add_argument("--method", choices=NAMES, help="speculate in both engines")
        parser.add_argument("--drafter", type=model, help="a model, as for the targets")
        parser.add_argument("--drafts", type=int, default=3, help="default: %(default)s")
        parser.add_argument(
            "--synthetic-length",
            type=float,
            metavar="TOKENS",
            help="accept this many tokens a round, with random weights; default: real weights",
        )

    @staticmethod
    def of(args: Namespace) -> "Speculation | None":
        if (args.method not in (None, "ngram")) != bool(args.drafter):
            raise SystemExit("Give --drafter exactly with a --method other than ngram.")
        if args.synthetic_length and not args.method:
            raise SystemExit("--synthetic-length needs a --method.")
        return args.method and Speculation(
            args.method, args.drafter, args.drafts, args.synthetic_length
        )

    def __str__(self) -> str:
        return f"{NAMES[self.method]}, {self.drafts} drafts, {self.acceptance} acceptance"

    @property
    def acceptance(self) -> str:
        return "synthetic" if self.synthetic_length else "true"

    def options(self, target: str) -> dict[str, Any]:
        """Returns further options of an `Arm`."""
        config: dict[str, Any] = {"method": self.method, "num_speculative_tokens": self.drafts}
        if self.drafter:
            config["model"] = self.drafter
        if self.synthetic_length:
            config["rejection_sample_method"] = "synthetic"
            config["synthetic_acceptance_length"] = self.synthetic_length
            return {"speculative_config": config}
        text = AutoTokenizer.from_pretrained(target)(TEXT.read_text("utf-8")).input_ids
        return {"speculative_config": config, "load_format": "auto", "text": text}

    def drafter_bytes(self) -> tuple[int, int]:
        """Estimates the drafter's 16-bit weights while it loads, and its KV for one position."""
        if not self.drafter:
            return 0, 0
        x = AutoConfig.from_pretrained(self.drafter)
        layer = 3 * x.intermediate_size + 6 * x.hidden_size
        weights = x.hidden_size * (x.num_hidden_layers * layer + 2 * x.vocab_size)
        return 2 * weights, 4 * x.num_hidden_layers * x.num_key_value_heads * x.head_dim
