site_name: mmreplay
theme:
  name: material
  font: false # It would come from another site.
  features: [content.code.copy, navigation.sections]
hooks: [scripts/site_hooks.py]
validation: { anchors: warn, omitted_files: warn, unrecognized_links: warn }
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warnings: false }
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            members_order: __all__
            show_root_heading: true
            show_source: false
            show_bases: false
nav:
  - Start: [index.md, install.md, guide.md, meaning.md]
  - Record: [gymnasium.md, pixels.md, formats.md, layouts.md]
  - Train: [sampling.md, choosing.md, forgetting.md, recipes.md, devices.md, integrations.md]
  - Keep it safe: [guarantees.md, checkpoints.md, clusters.md, ray.md]
  - Look up: [command-line.md, reference.md, format.md, benchmarks.md, architecture.md]
