"""A server's dealings with its sites: the handshake, who is there, and each round's requests."""
