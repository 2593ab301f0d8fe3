"""The fleet file, and the node settings that are derived from it."""
