# Triton in poll mode, and the converter in the matching PyTorch image.
#
#   docker compose up --wait                 serve on the GPU
#   docker compose up --wait triton-cpu      serve without one
#   HOST_UID=$(id -u) HOST_GID=$(id -g) docker compose run --rm convert trt
#
# An engine loads only where the libraries match, so both images take the one NGC_TAG.

x-server: &server
  image: nvcr.io/nvidia/tritonserver:${NGC_TAG:-26.10}-py3
  command:
    - tritonserver
    - --model-repository=/models
    - --model-control-mode=poll
    - --repository-poll-secs=${POLL_SECONDS:-5}
    - --exit-on-error=false
    - --strict-readiness=false
    - --cache-config=local,size=67108864
  volumes:
    - type: bind
      source: ${MODEL_REPOSITORY:-./model_repository}
      target: /models
      read_only: true
  ports:
    - 127.0.0.1:${HTTP_PORT:-8000}:8000
    - 127.0.0.1:${GRPC_PORT:-8001}:8001
    - 127.0.0.1:${METRICS_PORT:-8002}:8002
  shm_size: 1gb
  healthcheck:
    test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://localhost:8000/v2/health/ready"]
    interval: 5s
    timeout: 3s
    retries: 6
    start_period: 10m

x-gpu: &gpu
  resources:
    reservations:
      devices:
        - driver: nvidia
          device_ids: ["${GPU_ID:-0}"]
          capabilities: [gpu]

services:
  triton:
    <<: *server
    deploy: *gpu

  triton-cpu:
    <<: *server
    profiles: [cpu]

  convert:
    image: nvcr.io/nvidia/pytorch:${NGC_TAG:-26.10}-py3
    profiles: [tools]
    deploy: *gpu
    user: ${HOST_UID:-1000}:${HOST_GID:-1000}
    shm_size: 1gb
    working_dir: /workspace
    environment:
      HOME: /tmp/home
      USER: converter
      SOURCE: /source
      TRITON_PARITY_REPO: /models
    volumes:
      - type: bind
        source: ${MODEL_REPOSITORY:-./model_repository}
        target: /models
      - type: bind
        source: ${TRITON_PARITY_SOURCE:-.}
        target: /source
        read_only: true
      - type: bind
        source: .
        target: /workspace
        read_only: true
    entrypoint:
      - bash
      - -euo
      - pipefail
      - -c
      - |
        mkdir -p "$$HOME/source"
        tar -C "$$SOURCE" --exclude='./.*' --exclude=./model_repository --exclude=./build -c . |
          tar -C "$$HOME/source" -x
        python -m venv --without-pip --system-site-packages "$$HOME/venv"
        # The image's own torch and TensorRT are the reason to be here, so pip may not move them.
        python -m pip list --format=freeze |
          grep -iE '^(torch|torchvision|torch.tensorrt|tensorrt|numpy)==' > "$$HOME/keep.txt"
        PIP_CONSTRAINT="$$HOME/keep.txt" python -m pip --python "$$HOME/venv/bin/python" \
          install --quiet "$$HOME/source" >&2
        exec "$$HOME/venv/bin/convert" "$$@"
      - convert
    command: [--help]
