"""From an image in a message to the pixels that a tower reads. Only `decoding` imports Pillow."""
