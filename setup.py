"""What pyproject.toml cannot say: it can discover packages or map one to a directory, not both."""

import zlib
from pathlib import Path

from setuptools import Extension, find_namespace_packages, setup

SOURCE = "recviz/_native/loops.c"
# Optional: with no C compiler the install goes on, and recviz uses numpy instead.
loops = Extension(
    "recviz._native._loops",
    [SOURCE],
    define_macros=[("SOURCE_CHECKSUM", str(zlib.crc32(Path(SOURCE).read_bytes())))],
    extra_compile_args=["-O3", "-pthread"],
    extra_link_args=["-pthread"],
    optional=True,
    py_limited_api=True,
)
found = find_namespace_packages(include=["recviz", "recviz.*"], exclude=["*.__pycache__"])
setup(
    packages=[*found, "recviz._ext"],
    package_dir={"recviz": "recviz", "recviz._ext": "ext"},
    ext_modules=[loops],
)
