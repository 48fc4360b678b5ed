"""Real sites behind any of Flower's grids: the server's end, and a site's."""
