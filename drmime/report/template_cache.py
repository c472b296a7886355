"""Compiled templates, kept beside the kernels: compiling them takes a tenth of one `register`."""

import zlib
from contextlib import suppress
from pathlib import Path

from jinja2 import __version__ as jinja_version
from jinja2.bccache import Bucket, BytecodeCache

from drmime import __version__
from drmime.backends.cache import get_cache_directory


class TemplateCache(BytecodeCache):
    """Jinja validates an entry against the template's source, and zlib's checksum rejects a partial or damaged one."""

    def load_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError, zlib.error):
            bucket.bytecode_from_string(zlib.decompress(_get_entry_path(bucket).read_bytes()))

    def dump_bytecode(self, bucket: Bucket) -> None:
        path = _get_entry_path(bucket)
        with suppress(OSError):  # The kernel cache reports an unwritable directory.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(zlib.compress(bucket.bytecode_to_string(), 1))


def _get_entry_path(bucket: Bucket) -> Path:
    return get_cache_directory() / f"{bucket.key}-{__version__}-{jinja_version}.template"
