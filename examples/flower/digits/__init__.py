"""Two tasks of handwritten digits, as a Flower project."""
