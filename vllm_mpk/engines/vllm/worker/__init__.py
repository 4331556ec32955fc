"""What runs in vLLM's worker processes, one for each GPU."""
