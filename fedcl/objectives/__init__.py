"""What a model learns: its targets, its loss and its score."""
