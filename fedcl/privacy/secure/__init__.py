"""Secure aggregation (Bonawitz et al. 2017): the server learns the sum of updates, and no more.

    site i sends  x_i + PRG(b_i) + sum over j < i of PRG(s_ij) - sum over j > i of PRG(s_ij)

The pairwise masks cancel in the sum. Each site gives the others Shamir shares of its seed b_i and
of the key behind its s_ij. They help the server to rebuild the seed of a site whose vector arrived,
or else its key, and never both. Before that, the sites sign the list of whose vectors arrived, and
each checks that enough of the others were told the same.

A round has two such sums. The first finds how large each tensor is, so that the second can send it
as whole numbers with nothing clipped. `site.py` and `server.py` are the two sides.
"""
