# From the root of a checkout: conda env create -f environment.yml
name: gradclinic
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu=2.13.0
  - cloudpickle>=3
  - ipywidgets>=8.1
  - jupyterlab>=4.2
  - matplotlib-base>=3.9
  - nbformat>=5.9
  - psutil>=6
  - pygraphviz>=2
  - nbval>=0.11
  - pip
  - pip:
      - torchviz>=0.0.3
      - -e .
