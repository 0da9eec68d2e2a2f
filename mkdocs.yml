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
  - Tutorials: [tutorials/credit.md, tutorials/methylation.md, tutorials/investment.md]
  - Guides:
      - Fit: [tables.md, regression.md, data.md, choosing.md]
      - Use a fit: [questions.md, uncertainty.md, plots.md, saving.md]
      - Apply: [classification.md, segmentation.md, conjugate.md, recipes.md]
      - Work inside JAX: [pipelines.md, scale.md, custom.md]
  - The models: [models.md, counts.md, copula.md, fitting.md]
  - Reference: [api.md, special.md, migrating.md, results.md, reliability.md, benchmarks.md, contributing.md]
