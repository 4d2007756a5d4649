"""One self-contained HTML page that compares runs."""

from fedet.report.page import render

__all__ = ["render"]
