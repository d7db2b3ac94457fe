"""One episode as a page or a GIF: what an agent sees, what it infers, and what it does."""
