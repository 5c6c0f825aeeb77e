name: book

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      record:
        description: Make GPU records on a self-hosted runner
        type: boolean
        default: false

permissions:
  contents: read

defaults:
  run:
    shell: bash # with pipefail

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/setup
      - run: make lint
      - run: .venv/bin/python -m pytest -q

  cases:
    runs-on: ubuntu-latest
    outputs:
      names: ${{ steps.list.outputs.names }}
    steps:
      - uses: actions/checkout@v5
      - id: list
        run: |
          names=$(basename -s .ipynb notebooks/*.ipynb | jq -R . | jq -sc .)
          echo "names=$names" >> "$GITHUB_OUTPUT"

  notebooks:
    needs: cases
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        case: ${{ fromJSON(needs.cases.outputs.names) }}
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/setup
      - run: .venv/bin/casebook run "$CASE" --strict
        env:
          CASE: ${{ matrix.case }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: run-${{ matrix.case }}
          path: _build/runs

  site:
    needs: notebooks
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/setup
      - uses: actions/download-artifact@v7
        with:
          pattern: run-*
          merge-multiple: true
          path: _build/runs
      - run: .venv/bin/casebook build
      - run: .venv/bin/python -m pytest -q -m site
      - uses: actions/upload-pages-artifact@v5
        with:
          path: _build/html

  deploy:
    if: github.event_name == 'push'
    needs: [tests, site]
    runs-on: ubuntu-latest
    concurrency: pages
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v5

  # This job starts only by hand, but that does not protect the runner: a fork's pull request can edit
  # this file and run anything on it. Read "A GPU runner" in book/manual/hosting.md before adding one.
  record:
    if: github.event_name == 'workflow_dispatch' && inputs.record
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - name: Run and record each notebook that uses the GPU
        run: |
          casebook() { conda run --no-capture-output -n kernel-casebook python -m helpers "$@"; }
          mapfile -t cases < <(
            jq -r 'select(.metadata.casebook.gpu != false) | input_filename' notebooks/*.ipynb
          )
          status=0
          casebook run "${cases[@]}" -p device cuda --jobs 4 --rerun --out _build/gpu || status=1
          casebook record _build/gpu || status=1
          exit "$status"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: gpu-runs
          path: _build/gpu
