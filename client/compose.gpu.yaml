# Trains on an NVIDIA GPU: docker compose -f compose.yaml -f compose.gpu.yaml up -d
services:
  client:
    image: ${FEDCL_IMAGE:-fedcl:cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
