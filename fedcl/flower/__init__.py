"""The adapter between fedcl's strategies and Flower's messages, in both directions."""
