"""What makes every request end: loop detection, budgets, supervision and recovery."""
