"""The `vllm-mpk` command."""
