"""The user's own Python files, whose content is part of the name of a compared run."""

from fedcl.scenario.own_code import code_digests, own_files

__all__ = ["code_digests", "own_files"]
