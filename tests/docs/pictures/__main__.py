"""Draws the pictures in docs/images: all of them, or those that are named."""

import importlib
import sys
from pathlib import Path

IMAGES = Path(__file__).parents[3] / "docs" / "images"
FILES = {
    "demo": "demo.svg",
    "web-chat": "web-chat.png",
    "task-tree": "task-tree.svg",
    "background-tree": "background-tree.svg",
    "benchmark": "benchmark.svg",
}

if unknown := set(sys.argv[1:]) - FILES.keys():
    sys.exit(f"There is no picture {min(unknown)!r}. Choose from {', '.join(FILES)}.")
for name in sys.argv[1:] or FILES:
    # Imported one by one, so that a picture needs only its own libraries.
    picture = importlib.import_module(f"{__package__}.{name.replace('-', '_')}").draw()
    (IMAGES / FILES[name]).write_bytes(picture)
    print(f"docs/images/{FILES[name]}: {len(picture) / 1024:.0f} KiB")
