format: jb-book
root: index
parts:
  - caption: Start here
    chapters:
      - file: primer/first-week
      - file: chapters/primer
      - file: primer/symptoms
      - file: primer/glossary
  - caption: Investigations
    chapters:
      - file: chapters/mamba2-padding
      - file: chapters/packed-documents
      - file: chapters/rope-bf16
      - file: chapters/offset-overflow
      - file: chapters/cuda-graph-decode
      - file: chapters/nvfp4-o-projection
      - file: chapters/mamba2-8b-checkpoint
      - file: chapters/eagle3-attention
  - caption: Manual
    chapters:
      - file: manual/install
      - file: manual/your-own-bug
      - file: manual/toolkit
      - file: manual/tolerances
      - file: manual/checkpoints
      - file: manual/megatron
      - file: manual/commands
      - file: manual/claims
      - file: manual/authoring
      - file: manual/hosting
      - file: manual/api
      - file: status
