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
