"""Images inside the worker: where they lie among the tokens, and when the tower reads them."""
