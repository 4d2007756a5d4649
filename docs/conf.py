"""Sphinx's settings for `make docs`."""

project = "fedet"
extensions = ["myst_parser"]
root_doc = "index"
myst_heading_anchors = 3
html_theme = "furo"
html_title = "The fedet manual"
