"""A pydicom decoder plugin for the JPEG variants that Pillow lacks, through imagecodecs."""

import imagecodecs
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

_JPEG_LS_SYNTAXES = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
_SYNTAXES = (uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGExtended12Bit, *_JPEG_LS_SYNTAXES)


def register_plugin() -> None:
    for syntax in _SYNTAXES:
        get_decoder(syntax).add_plugin("drmime", (__name__, decode_frame.__name__))


def is_available(syntax: str) -> bool:
    return syntax in _SYNTAXES


def decode_frame(encoded: bytes, runner: DecodeRunner) -> bytes:
    decode = imagecodecs.jpegls_decode if runner.transfer_syntax in _JPEG_LS_SYNTAXES else imagecodecs.jpeg8_decode
    pixels = decode(encoded)
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", 0)
    return pixels.astype(f"<u{runner.bits_allocated // 8}").tobytes()
