"""Readers and writers of stored files."""
