"""A site: what it answers, what it keeps, and the one door through which anything leaves it."""
