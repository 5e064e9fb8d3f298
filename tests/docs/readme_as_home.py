"""MkDocs hooks that build the site from pages written to be read in the repository."""

import re
from pathlib import Path

from mkdocs.plugins import get_plugin_logger
from mkdocs.structure.files import File
from pygments.formatters import HtmlFormatter

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")
LINK_TO_A_FILE = re.compile(r"\]\((?!#|\w+:)")
LINK_OUT_OF_DOCS = re.compile(r"\[([^\]]+)\]\(\.\./([^)#]+)[^)]*\)")
STYLES = """
.wy-nav-content { max-width: 62em; }
.rst-content .section table.docutils td { white-space: normal; }
.rst-content li code { white-space: normal; }
"""


def on_config(config):
    """Each table of pages is a section, named by its first header cell."""
    config.nav = [{"Home": "index.md"}]
    for section, rows in re.findall(r"^\| ([^|]+) \| Topic \|\n((?:\|.*\n)+)", README, re.M):
        pages = re.findall(r"^\| \[(.+?)\]\(docs/(.+?)\)", rows, re.M)
        config.nav.append({section: [{title.strip("`"): path} for title, path in pages]})


def on_files(files, config):
    home = LINK_TO_A_FILE.sub("](../", README).replace("](../docs/", "](")
    files.append(File.generated(config, "index.md", content=home))
    styles = HtmlFormatter().get_style_defs(".highlight") + STYLES
    files.append(File.generated(config, "site.css", content=styles))


def on_page_markdown(markdown, page, **_):
    """The site holds no source files, so a link to one is checked and then becomes text."""

    def unlink(link):
        if not (ROOT / link[2]).exists():
            get_plugin_logger(__name__).warning(f"{page.file.src_uri} links to no file: {link[0]}")
        return link[1]

    return LINK_OUT_OF_DOCS.sub(unlink, markdown.replace("](../README.md", "](index.md"))
