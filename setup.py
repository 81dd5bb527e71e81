from setuptools import find_packages, setup

# Top-level folders that install inside the package.
GRAFTED = {"vllm_ddtree.model_executor": "model_executor", "vllm_ddtree.csrc": "csrc"}

setup(
    packages=[*find_packages(include=["vllm_ddtree*"]), *GRAFTED],
    package_dir={"vllm_ddtree": "vllm_ddtree", **GRAFTED},
    package_data={
        "vllm_ddtree": ["py.typed", "demo_drafter/*"],
        "vllm_ddtree.csrc": ["**/*.cu", "**/*.cuh", "**/*.cpp", "**/*.h"],
    },
)
