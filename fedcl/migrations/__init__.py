"""Turns what earlier releases stored into today's format. No other module knows an earlier one.

Format 1 is all that was written before format 2. Its first release differs from its later ones in
some defaults and keys.

A reader migrates in memory, and leaves the folder as it is. A writer first calls a function of
`folders`, which replaces each file whole and the one that states the folder's format last. Every
migration leaves today's values alone, so an upgrade that was killed is simply done again.
"""
