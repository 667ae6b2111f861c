site_name: replaydb
site_description: An embedded, crash-safe replay buffer for reinforcement learning
site_dir: build/site
strict: true
exclude_docs: |
  site/*.py
  __pycache__/
not_in_nav: source/
watch: [README.md, src]
hooks: [docs/site/pages.py]
extra_css: [site/style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Start here:
      - "Tutorial: train, kill, resume": tutorial.md
      - "Tutorial: robot data": tutorial-robots.md
      - Coming from another buffer: coming-from.md
      - Installing, and platforms: platforms.md
      - Glossary: glossary.md
      - Troubleshooting: troubleshooting.md
  - Manual:
      - guide.md
      - Recipes: recipes.md
      - roles.md
      - robots.md
      - Curation: curation.md
      - datasets.md
      - integrations.md
      - accelerators.md
      - scaling.md
      - Object stores: remote.md
      - extending.md
      - migration.md
      - cli.md
  - API:
      - Overview: api/index.md
      - api/buffer.md
      - api/data.md
      - api/views.md
      - api/samplers.md
      - api/errors.md
      - api/distributed.md
      - api/formats.md
      - api/integrations.md
      - api/compat.md
  - Background:
      - guarantees.md
      - performance.md
      - format.md
      - architecture.md
      - contributing.md

theme:
  name: material
  font: false # The site loads nothing from other hosts.
  icon:
    logo: material/database-sync
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
      toggle: { icon: material/weather-night, name: Switch to dark }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal
      toggle: { icon: material/weather-sunny, name: Switch to light }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search:
      separator: '[\s.,:;()=`]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false # It reads the source, so the kernels need not be compiled.
            extensions: [docs/site/docstrings.py]
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_"]
            group_by_category: false
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true
