site_name: bidroute
site_description: PyTorch routing layers in which experts bid for each input and compute has a price

theme:
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - index.md
  - Guide: [speeding.md, command.md, runtimes.md, bidding.md, training.md, dial.md, conversion.md, tokens.md, depth.md, upcycling.md, published.md, int8.md, serving.md, saving.md, padding.md, distributed.md, gpu.md, supermasks.md]
  - Evidence: [results.md, performance.md, comparison.md]
  - Reference: [api.md, architecture.md]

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
