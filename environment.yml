# A GPU workstation. After creating and activating it, `make kernels` compiles the CUDA packages,
# which must be built against the torch that is installed here.
name: kernel-casebook
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.13
  - pytorch=2.10=cuda129*
  - triton
  - numpy<2.4  # Triton 3.6's interpreter fails on newer ones
  - cuda-version=12.9
  - cuda-nvcc
  - cuda-libraries-dev
  - cxx-compiler
  - make
  - ninja
  - nodejs
  - packaging
  - psutil
  - setuptools
  - wheel
  - jupyter-book=1.0
  - papermill
  - pip
  - pip:
      - transformers==5.17.0
      - sphinx-book-theme==1.3.0
      - myst-nb==1.4.0
      - -e .[book,test]
