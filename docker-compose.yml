# Triton in poll mode, and the converter in the matching PyTorch image.
#
#   docker compose up --wait                 serve on the GPU
#   docker compose up --wait triton-cpu      serve without one
#   HOST_UID=$(id -u) HOST_GID=$(id -g) docker compose run --rm convert trt
#
# A TensorRT engine loads only with the libraries that built it, so both images use one NGC_TAG.

x-server: &server
  image: nvcr.io/nvidia/tritonserver:${NGC_TAG:-26.10}-py3
  command:
    - bash
    - -c
    # From 25.06 on, Triton limits HTTP requests to 64 MiB. Raise the limit if the option exists.
    - |
      if "$$1" --help 2>&1 | grep -q -e --http-max-input-size; then
        set -- "$$@" --http-max-input-size=2147483647
      fi
      exec "$$@"
    - bash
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
    environment:
      # The image asks for every GPU, and gets them where nvidia is Docker's default runtime.
      NVIDIA_VISIBLE_DEVICES: void

  convert:
    image: nvcr.io/nvidia/pytorch:${NGC_TAG:-26.10}-py3
    profiles: [tools]
    deploy: *gpu
    user: ${HOST_UID:-1000}:${HOST_GID:-1000}
    userns_mode: ${USERNS_MODE:-}
    init: true
    shm_size: 1gb
    working_dir: /workspace
    environment:
      HOME: /tmp
      USER: converter
      SOURCE: /source
      TRITON_PARITY_REPO: /models
      NGC_TAG: ${NGC_TAG:-26.10}
      TRITON_PARITY_IN_IMAGE: "1"
      # Passed through from the host, if they are set there.
      PIP_INDEX_URL:
      PIP_EXTRA_INDEX_URL:
      PIP_TRUSTED_HOST:
      PIP_PROXY:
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
      - -c
      - |
        set -euo pipefail
        # Keep standard output for the tool's results: save it as descriptor 3 during the setup.
        exec 3>&1 >&2
        mkdir -p "$$HOME/source"
        tar -C "$$SOURCE" --exclude='./.*' --exclude=./model_repository --exclude=./build -c . |
          tar -C "$$HOME/source" -x
        python -m venv --without-pip --system-site-packages "$$HOME/venv"
        # Pin the image's torch and TensorRT, which must match the server's.
        python -m pip list --format=freeze |
          grep -iE '^(torch|torchvision|torch.tensorrt|tensorrt|numpy)==' > "$$HOME/keep.txt"
        export PIP_CONSTRAINT="$$HOME/keep.txt"
        pip() { python -m pip --python "$$HOME/venv/bin/python" --quiet "$$@"; }
        # If /wheels is mounted, cache the wheels there, so that only the first run needs an index.
        keep_wheels() {
          python -m pip --python "$$HOME/venv/bin/python" list --local --format=freeze \
            --exclude triton-parity > "$$HOME/added.txt" &&
            new=$$(mktemp -d /wheels/.new.XXXXXX) &&
            pip wheel --no-deps --wheel-dir "$$new" -r "$$HOME/added.txt" setuptools &&
            mv -f "$$new"/* /wheels && rm -r "$$new"
        }
        package="$$HOME/source$${TRITON_PARITY_EXTRAS:-}" # Such as [onnx].
        if [ ! -d /wheels ]; then
          pip install "$$package"
        elif ! pip install --no-index --find-links /wheels "$$package" 2> /dev/null; then
          pip install "$$package"
          keep_wheels || echo "The wheels could not be kept for the next run."
        fi
        set -- bash -c 'exec "$$@" >&3' bash "$$HOME/venv/bin/convert" "$$@"
        # NVIDIA's own entrypoint checks the driver, and sets CUDA up for an older one.
        if [ -x /opt/nvidia/nvidia_entrypoint.sh ]; then
          set -- /opt/nvidia/nvidia_entrypoint.sh "$$@"
        fi
        exec "$$@"
      - convert
    command: [--help]
