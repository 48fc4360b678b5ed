"""Where clients run."""

from fedcl.runtimes.launch import describe, launch, resume

__all__ = ["describe", "launch", "resume"]
