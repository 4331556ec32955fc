"""`vllm-mpk ab` times two arms through the OpenAI API. It imports neither torch nor vLLM."""
