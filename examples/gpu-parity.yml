# Converts a model to TensorRT, serves both models, and fails if their outputs differ.
# Copy this file to .github/workflows/, and edit the lines marked EDIT.
#
# It needs a self-hosted runner with Docker, the NVIDIA Container Toolkit and Python 3.11 or later.
# NVIDIA's images of this tag need driver 580 or later.
# If several runners share a host, give each its own GPU: set GPU_ID, such as GPU_ID=1, in each
# runner's .env file.
name: GPU parity

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

env:
  # The image that compiles the engine and the image that serves it must have the same tag.
  NGC_TAG: "26.10"
  COMPOSE_PROJECT_NAME: parity-${{ github.run_id }}-${{ github.run_attempt }}
  COMPOSE_FILE: compose/docker-compose.yml
  MODEL_REPOSITORY: ${{ github.workspace }}/model_repository
  # Port 0 lets Docker pick a free port, so jobs on the same host do not collide.
  HTTP_PORT: "0"
  GRPC_PORT: "0"
  METRICS_PORT: "0"

jobs:
  parity:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4

      - name: Install
        env:
          # EDIT: set this repository variable to triton-parity's git URL, or to a wheel.
          SOURCE: ${{ vars.TRITON_PARITY_SOURCE }}
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install "$SOURCE"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
          "$RUNNER_TEMP/venv/bin/triton-parity" serve --export-compose compose
          mkdir -p reports

      - name: Convert
        # EDIT: give your model, weights, input shape, labels and normalisation.
        run: |
          convert trace model.py:Net --weights weights.pt --input-shape 3,224,224 \
            --max-batch-size 8 --labels classes.txt \
            --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225
          convert trt --engine compose
          validate lint --release "$NGC_TAG"

      - name: Serve
        run: docker compose up --wait triton

      - name: Compare
        # EDIT: point --data at your validation data.
        run: |
          validate compare pt trt --data validation/ --require-data \
            --url "$(docker compose port triton 8000)" \
            --junit reports/parity.xml --markdown reports/summary.md --json reports/parity.json \
            --html reports/parity.html --save-worst reports/worst.golden

      - name: Summarise
        if: always()
        run: if [ -f reports/summary.md ]; then cat reports/summary.md >> "$GITHUB_STEP_SUMMARY"; fi

      - name: Keep the server's log
        if: failure()
        run: docker compose logs --no-color triton > reports/triton.log

      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: parity-reports
          path: reports/

      - name: Tear down
        if: always()
        run: docker compose --profile "*" down --remove-orphans
