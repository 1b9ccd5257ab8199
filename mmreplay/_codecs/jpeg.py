"""JPEG."""

from mmreplay._codecs.image import Jpeg as Jpeg
