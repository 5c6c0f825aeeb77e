name: Set up the casebook
description: Install the locked packages into .venv, and keep downloaded models between runs.
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
        cache: pip
        cache-dependency-path: .ci/*.lock
    - uses: actions/cache@v5
      with:
        path: ~/.cache/huggingface
        key: models-${{ github.job }}-${{ matrix.case }}
    - run: make setup
      shell: bash
