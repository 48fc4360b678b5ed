"""Real sites and their server, under `fedcl serve` and in a Flower app.

`protocol` has the messages. `client` is a site, which answers them. `server` sends them, as the
coordinator's runtime. `transport` is fedcl's own gRPC link, with its certificates.
"""
