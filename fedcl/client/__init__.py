"""One client's side of a run: its round, its state between rounds, and its messages."""
