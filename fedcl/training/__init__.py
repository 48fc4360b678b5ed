"""Running many clients as one batch. Methods know nothing of this package."""
