"""pyproject.toml can discover packages or map one to a directory, but not both."""

from setuptools import find_namespace_packages, setup

found = find_namespace_packages(include=["recviz", "recviz.*"], exclude=["*.__pycache__"])
setup(packages=[*found, "recviz._ext"], package_dir={"recviz": "recviz", "recviz._ext": "ext"})
