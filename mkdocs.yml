site_name: shardfit
site_description: Fine-tune Hugging Face language models on several GPUs with one command.
strict: true
use_directory_urls: false  # So that the built pages also open from a folder.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
nav:
  - index.md
  - Tutorial: tutorial.md
  - Tutorial on images: images-tutorial.md
  - concepts.md
  - Tasks:
      - judging.md
      - generating.md
      - publishing.md
      - lm-eval.md
      - continuing.md
      - long-context.md
      - large-models.md
      - slurm.md
      - clusters.md
      - sharing.md
      - images.md
      - preference.md
      - feedback.md
      - distillation.md
      - rewards.md
      - mixtures.md
      - migrating.md
      - python.md
  - Reference:
      - keys.md
      - recipes.md
      - data.md
      - metrics.md
      - models.md
      - strategies.md
      - planning.md
      - runs.md
      - checkpoints.md
      - devices.md
      - speed.md
      - troubleshooting.md
      - performance.md
  - Developing:
      - architecture.md
      - testing.md
      - gpu-check.md
