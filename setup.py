import os
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

# Top-level folders that install inside the package.
GRAFTED = {"vllm_ddtree.model_executor": "model_executor", "vllm_ddtree.csrc": "csrc"}

# "all", or architectures such as "90,100": compile the CUDA op now rather than at first use.
CUDA_ARCHS = os.environ.get("VLLM_DDTREE_BUILD_CUDA")


class BuildWithCudaOp(build_py):
    def run(self):
        super().run()
        sys.path.insert(0, str(Path(__file__).resolve().parent))
        try:
            from vllm_ddtree.ops.attention import cuda_build
        except ImportError as error:
            sys.exit(f"VLLM_DDTREE_BUILD_CUDA needs {error.name}; pass --no-build-isolation")
        try:
            library = cuda_build.build(cuda_build.parse_archs(CUDA_ARCHS))
        except (ValueError, RuntimeError) as error:
            sys.exit(f"VLLM_DDTREE_BUILD_CUDA: {error}")
        package = Path() if self.editable_mode else Path(self.build_lib, "vllm_ddtree")
        shutil.copy(library, package / "csrc" / "cuda" / cuda_build.prebuilt_name())


class PlatformDistribution(Distribution):
    def has_ext_modules(self):
        return True


WITH_CUDA_OP = {"cmdclass": {"build_py": BuildWithCudaOp}, "distclass": PlatformDistribution}

setup(
    packages=[*find_packages(include=["vllm_ddtree*"]), *GRAFTED],
    package_dir={"vllm_ddtree": "vllm_ddtree", **GRAFTED},
    package_data={
        "vllm_ddtree": ["py.typed", "demo_drafter/*", "tree/scorer/*.json"],
        "vllm_ddtree.csrc": ["**/*.cu", "**/*.cuh", "**/*.cpp", "**/*.h"],
    },
    **(WITH_CUDA_OP if CUDA_ARCHS else {}),
)
