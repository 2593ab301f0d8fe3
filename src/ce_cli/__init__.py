"""The `ce` command: argument parsing and printing."""
