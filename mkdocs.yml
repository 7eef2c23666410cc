site_name: optax_rprop
site_description: Rprop optimisers for JAX and Optax
exclude_docs: "*.py"
hooks: [docs/equations.py]

nav:
  - index.md
  - Using it: [choosing.md, fitting.md, stopping.md, uncertainty.md, recipes.md]
  - The methods: [rules.md, rotated.md]
  - Evidence: [races.md, performance.md, reproduction.md]
  - Reference: [api.md, baselines.md, changelog.md, architecture.md]

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

validation:
  links: {anchors: warn}
  nav: {omitted_files: warn}

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.arithmatex: {generic: true, tex_inline_wrap: ["", ""], tex_block_wrap: ["", ""]}
  - pymdownx.snippets: {check_paths: true}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_"]
            group_by_category: false
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
