"""The trainer, which runs many clients as one batch. Methods know nothing of this package."""
