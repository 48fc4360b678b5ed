"""What every layer builds on: errors, options, addressed randomness and trees of tensors."""
