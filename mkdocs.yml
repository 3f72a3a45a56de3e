site_name: recviz
use_directory_urls: false
strict: true
exclude_docs: "*.py"
hooks: [docs/hooks.py]

theme: { name: readthedocs, highlightjs: false, navigation_depth: 2 }
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - install.md
  - Guides:
      - guides/healthy.md
      - guides/what-broke.md
      - guides/worth.md
      - guides/table-size.md
      - guides/smaller-model.md
      - guides/replica.md
      - guides/daily-run.md
      - guides/many-ranks.md
      - dashboard.md
  - Reference:
      - reference/tracking.md
      - reference/models.md
      - reference/run.md
      - reference/findings.md
      - reference/showing.md
      - reference/offline.md
      - reference/command.md
      - reference/jobs.md
      - reference/gpu.md
      - reference/compression.md
      - reference/pruning.md
      - reference/streaming.md
      - reference/deltas.md
      - reference/batches.md
      - reference/format.md
  - About:
      - performance.md
      - internals.md
      - CHANGELOG.md
