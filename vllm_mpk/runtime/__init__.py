"""Runs encoded programs: as a CUDA megakernel, or on the CPU in PyTorch."""
