site_name: jaxctrl
theme:
  name: readthedocs
nav:
  - index.md
  - concepts.md
  - settings.md
  - held.md
  - experiments.md
  - live.md
  - variants.md
  - guard.md
  - identification.md
  - extending.md
  - api.md
  - papers.md
  - performance.md
  - architecture.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_signature_annotations: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
