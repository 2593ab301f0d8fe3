"""The nodes of a simulated flight."""
