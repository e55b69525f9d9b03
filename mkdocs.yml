site_name: bidroute
site_description: PyTorch routing layers in which experts bid for each input and compute has a price

theme:
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Overview: index.md
  - Tutorials: [tutorial-speed-up.md, tutorial-bidnet.md]
  - bidding.md
  - How to: [speeding.md, conversion.md, training.md, serving.md, published.md, hardware.md, supermasks.md]
  - results.md
  - Reference: [api.md, command.md, architecture.md]

markdown_extensions: [pymdownx.superfences, toc: {permalink: true}]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
