"""Runs with real sites, over any Flower `Grid`.

On the server, `deployment` drives the run and `router` reaches the sites. At a site, `handler`
answers. `protocol` defines the messages between them.
"""
