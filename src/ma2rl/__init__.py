"""Train a cooperative team once, and run the same policy on teams of any size."""
