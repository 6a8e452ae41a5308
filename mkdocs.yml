site_name: tensorlib
site_description: One copy of a tensor for all the processes of a Linux machine
site_dir: build/manual
use_directory_urls: false # so that the pages can be opened from disk
exclude_docs: /tools/
hooks: [docs/tools/repository.py]
not_in_nav: |
  /docker/
  /examples/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the reader's own fonts, and none from another host
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 4 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            extensions: [docs/tools/docstrings.py]
            filters: ["!^_", "^__(getitem|setitem|contains|dlpack)__$"]
            heading_level: 3
            inherited_members: true
            line_length: 72
            members_order: source
            overloads_only: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: index.md
  - tutorial.md
  - concepts.md
  - alternatives.md
  - Guides:
      - guides/install.md
      - guides/models.md
      - guides/workers.md
      - guides/tables.md
      - guides/objects.md
      - guides/links.md
      - guides/filling.md
      - guides/channels.md
      - guides/queues.md
      - guides/files.md
      - guides/memory.md
      - guides/snapshots.md
      - guides/http.md
      - guides/c.md
      - guides/console.md
      - guides/deployment.md
      - guides/access.md
      - guides/monitoring.md
      - guides/cluster.md
      - guides/plasma.md
      - guides/troubleshooting.md
  - Reference:
      - reference/python.md
      - reference/c.md
      - reference/frameworks.md
      - reference/files.md
      - reference/http.md
      - reference/cli.md
      - reference/settings.md
      - reference/limits.md
      - reference/guarantees.md
      - reference/performance.md
  - Internals:
      - internals/architecture.md
      - internals/channels.md
      - internals/format.md
      - CONTRIBUTING.md
