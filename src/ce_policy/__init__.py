"""The policy that decides which view trains which patch, and the log of its decisions."""
