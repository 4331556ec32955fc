"""What runs in vLLM's engine core process, beside its scheduler."""
