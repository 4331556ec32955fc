from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

setup(
    ext_modules=[
        Pybind11Extension(
            "vllm_mpk._C",
            ["csrc/bindings.cpp"],
            depends=["csrc/program.h", "csrc/verify.h"],
            cxx_std=17,
        )
    ]
)
