"""Options of the larger commands. They import nothing heavy, so `--help` starts quickly."""
