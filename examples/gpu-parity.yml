# Converts the models in pyproject.toml, serves them, and fails if a variant's outputs differ.
# Copy this file to .github/workflows/, and edit the line marked EDIT. Describe your models as
# examples/models.toml does.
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
          mkdir -p reports model_repository

      # With the last run's repository, only what has changed is converted.
      - uses: actions/cache/restore@v4
        with:
          path: model_repository
          key: models-${{ env.NGC_TAG }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: models-${{ env.NGC_TAG }}-

      # NVIDIA's image polls the repository, and loads each model that `check` publishes.
      - name: Serve
        run: docker compose up --wait triton

      - name: Check
        run: |
          triton-parity check --engine compose --url "$(docker compose port triton 8000)" \
            --wait 300 --junit reports/parity.xml --markdown reports/summary.md \
            --html reports/parity.html --json reports/parity.json --save-worst-in reports/

      - name: Lint
        if: ${{ !cancelled() }}
        run: validate lint --release "$NGC_TAG"

      - name: Remove old versions
        if: ${{ !cancelled() }}
        run: convert prune

      - uses: actions/cache/save@v4
        if: ${{ !cancelled() }}
        with:
          path: model_repository
          key: models-${{ env.NGC_TAG }}-${{ github.run_id }}-${{ github.run_attempt }}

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
