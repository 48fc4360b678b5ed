"""Parts that the distilling strategies are built from."""
