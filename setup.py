"""The package mapping: `kernels/` and `reference/` install inside `pixie_fast`. The rest is in pyproject.toml."""

from setuptools import setup

LAYERS = ("cli", "enhancing", "training", "evaluation", "tuning", "model", "data", "ops", "portable", "core")
INNER = ("data.formats", "data.metadata", "data.video", "model.foreign", "kernels", "kernels.common", "reference")

setup(
    packages=["pixie_fast", *(f"pixie_fast.{name}" for name in (*LAYERS, *INNER))],
    package_dir={"pixie_fast.kernels": "kernels", "pixie_fast.reference": "reference"},
    package_data={"pixie_fast": ["py.typed", "sample.jpg", "weights/*"]},
)
