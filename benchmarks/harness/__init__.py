"""What the benchmarks share. The tests use its ranks on one GPU too, through a link."""
