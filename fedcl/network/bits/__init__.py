"""`compression.bits`: a part as one entropy-coded message, within a budget of bits."""
