from ma2rl.run.progress import progress_bar

__all__ = ["progress_bar"]
