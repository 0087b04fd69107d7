site_name: nonlin
site_description: Neural-network activation functions, written once and compiled
site_dir: build/site
use_directory_urls: false # so that the site opens from the disk, with no server
hooks: [tools/mkdocs_hooks.py]
extra_css: [site.css]

theme:
  name: material
  font: false # the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Start here:
      - tutorial.md
      - basics.md
      - Catalogue: catalogue.md
      - migrating.md
  - Guides:
      - rows.md
      - custom.md
      - arrays.md
      - jax.md
      - export.md
      - cli.md
  - With PyTorch:
      - pytorch.md
      - patching.md
      - logits.md
      - compiling.md
      - cuda.md
  - Measurements:
      - accuracy.md
      - performance.md
  - Reference:
      - nonlin: reference/nonlin.md
      - nonlin.torch: reference/torch.md
      - nonlin.webgpu: reference/webgpu.md
      - nonlin.accuracy: reference/accuracy.md
      - What a formula may use: reference/formulas.md
      - glossary.md
  - The project:
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
