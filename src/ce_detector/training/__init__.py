"""Trains a detector from labelled boxes."""
