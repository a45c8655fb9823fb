# For NVIDIA GPUs: docker compose --file compose.yaml --file compose.cuda.yaml up --build
services:
  saltgate:
    build:
      args: {DEVICE: cuda}
    environment:
      SALTGATE_DEVICE: cuda  # so that a missing GPU is an error, and not a slow server
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
