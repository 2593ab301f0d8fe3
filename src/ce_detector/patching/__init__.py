"""On-board patching: the frame cache, training methods, validation, storage and rollback."""
