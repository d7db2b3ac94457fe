"""Ways of learning from rollouts. Each learner owns its state and its update."""
