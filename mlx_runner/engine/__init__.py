"""The worker process: one loop that plans a step, runs it, and commits its tokens."""
