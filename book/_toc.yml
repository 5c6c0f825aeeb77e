format: jb-book
root: index
parts:
  - caption: Investigations
    chapters:
      - file: chapters/mamba2-padding
      - file: chapters/nvfp4-o-projection
      - file: chapters/cuda-graph-decode
      - file: chapters/eagle3-attention
      - file: chapters/mamba2-8b-checkpoint
      - file: chapters/offset-overflow
  - caption: Manual
    chapters:
      - file: manual/install
      - file: manual/commands
      - file: manual/claims
      - file: manual/toolkit
      - file: manual/checkpoints
      - file: manual/megatron
      - file: status
