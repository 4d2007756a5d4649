"""The small app that `fedet new` writes. Its files are in `template/`."""

from fedet.starter.writing import write_app

__all__ = ["write_app"]
