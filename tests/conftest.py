import torch

# Tiny models gain nothing from more, and results depend on the count in their last bits.
torch.set_num_threads(1)
