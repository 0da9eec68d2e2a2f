site_name: betajax
theme:
  name: material
  font: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            show_root_heading: true
            show_source: false
            heading_level: 3
markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.superfences
  - tables
extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@3/es5/tex-mml-chtml.js
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - tables.md
  - wide.md
  - regression.md
  - Models: [models.md, choosing.md, data.md, fitting.md, counts.md, copula.md]
  - Using a fit: [questions.md, uncertainty.md, plots.md, saving.md, classification.md, segmentation.md, recipes.md]
  - JAX: [pipelines.md, scale.md, compilation.md, custom.md]
  - Mathematics: [conjugate.md, special.md]
  - Measurements: [results.md, benchmarks.md]
  - Reference: [api.md, migrating.md, contributing.md]
