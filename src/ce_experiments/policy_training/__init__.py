"""Recording the outcome of each patch type for each fault, as training data for the DQN."""
