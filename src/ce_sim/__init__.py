"""Procedurally generated airport scenes with ground-truth labels."""
