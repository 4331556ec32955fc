"""A comparison may give both of its engines the same drafter."""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from harness.cases import model

NAMES = {"ngram": "n-gram", "eagle": "EAGLE", "eagle3": "EAGLE-3", "dflash": "DFlash", "mtp": "MTP"}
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
        if (args.method not in (None, "ngram", "mtp")) != bool(args.drafter):
            raise SystemExit("Give --drafter exactly with a --method other than ngram or mtp.")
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

    def drafter_bytes(self, target: str) -> tuple[int, int]:
        """Estimates the drafter's 16-bit weights while it loads, and its KV for one position."""
        if self.method == "ngram":
            return 0, 0
        x = AutoConfig.from_pretrained(self.drafter or target).get_text_config()
        layers = x.num_hidden_layers if self.drafter else 1  # MTP adds a layer like the target's.
        experts = getattr(x, "num_experts", 0)
        inner = experts * x.moe_intermediate_size if experts else x.intermediate_size
        weights = x.hidden_size * (layers * (3 * inner + 6 * x.hidden_size) + 2 * x.vocab_size)
        return 2 * weights, 4 * layers * x.num_key_value_heads * x.head_dim
