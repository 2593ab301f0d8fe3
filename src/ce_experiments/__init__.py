"""Benchmarks and experiments that score the fleet against ground truth."""
