"""The package mapping: `kernels/` and `reference/` install inside `pixie_fast`. The rest is in pyproject.toml."""

from setuptools import setup

setup(
    packages=["pixie_fast", "pixie_fast.ops", "pixie_fast.kernels", "pixie_fast.reference"],
    package_dir={"pixie_fast.kernels": "kernels", "pixie_fast.reference": "reference"},
    package_data={"pixie_fast": ["py.typed"]},
)
