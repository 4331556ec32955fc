"""The verifiers, which check a program's bytes and trust no compiler pass."""
