"""Importing this package registers timm names that end in `_fme`, `_route`, `_rpc` and `_frpc`, and `zfnet`."""

from anyangle_timm import converted
from anyangle_timm._zfnet import ZFNet

__all__ = ["ZFNet", "converted"]
