site_name: agentloop
docs_dir: ../../docs
site_dir: ../../build/site
use_directory_urls: false
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # it would load from a CDN; Pygments colours the code instead
  navigation_depth: 3
extra_css: [site.css]

# It makes the README the home page, and the README's tables the navigation.
hooks: [readme_as_home.py]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../..]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            extensions: [pinned_signatures.py]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_overloads: false
            signature_crossrefs: true
