"""This package times, profiles and tunes the megakernel on a GPU, without an engine."""
