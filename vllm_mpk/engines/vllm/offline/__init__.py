"""What runs in the `vllm-mpk` command, without a server."""
