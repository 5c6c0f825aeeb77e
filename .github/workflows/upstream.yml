# The tests and the notebooks on the newest upstream releases. It is red only for news: a bug that
# is gone from its claim's `mended_in` on leaves it green.
#
# GitHub disables a scheduled workflow in an idle repository, with all its other triggers. So
# book.yml, which must run on every push, has no schedule.
name: upstream

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash # with pipefail

jobs:
  newest-tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/setup
      - run: make upgrade
      - run: .venv/bin/python -m pytest -q

  newest-notebooks:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/setup
      - run: make upgrade
      - run: .venv/bin/casebook run --jobs 2 --rerun
      - name: Report what the chapters did not expect
        if: ${{ !cancelled() }}
        run: .venv/bin/casebook report | tee -a "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: upstream-runs
          path: _build/runs
