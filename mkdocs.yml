site_name: trl-agents
site_dir: build/site
strict: true
hooks: [.ci/site_pages.py]
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: readthedocs
extra_css: [site.css]

markdown_extensions:
  - toc: { permalink: true, toc_depth: 2 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # What the manual doesn't name is for the library's other layers.
            filters:
              - "!^_"
              - "!^(as_plain|burned_in|check_model|definition|in_bfloat16|unpacked|warm_up_action)$"
              - "!^(Rulewise|Schedule|as_numbers|current)$"
              - "!^(observed|inputs|outcome_shape|signature|unused_key)$"
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list

nav:
  - Overview: index.md
  - Start:
      - tutorial.md
      - terms.md
      - coming-from.md
  - Training:
      - training.md
      - command-line.md
      - settings.md
      - experiments.md
      - comparing.md
  - Tasks:
      - environments.md
      - pure-environments.md
      - mujoco.md
      - jax.md
  - Building an agent:
      - composing.md
      - losses.md
      - recipes.md
      - extending.md
      - replay.md
      - debugging.md
  - Kinds of agent:
      - recurrent.md
      - offline.md
      - teams.md
      - data.md
  - Speed:
      - backends.md
      - benchmark.md
  - Reference:
      - reference.md
      - figures.md
      - run-folder.md
  - The project:
      - architecture.md
      - contributing.md
