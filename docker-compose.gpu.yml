# The clients share one NVIDIA GPU:
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
x-gpu: &gpu
  build:
    args: {TORCH: "${FEDCL_TORCH:-cuda}"} # such as cu126, for an older driver or card
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

services:
  client-0: *gpu
  client-1: *gpu
  client-2: *gpu
  supernode-0: *gpu
  supernode-1: *gpu
