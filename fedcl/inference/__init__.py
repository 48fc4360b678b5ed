"""Trained models, read back from a folder: `Result.model()` and `fedcl predict`."""
