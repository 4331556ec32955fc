"""Measures the megakernel on a GPU, without an engine."""
