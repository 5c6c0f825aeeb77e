"""The quick build copies this over a package's own setup.py, with a recipe.json beside it."""

import json
from pathlib import Path

if __name__ == "__main__":
    from setuptools import find_namespace_packages, setup
    from torch.utils.cpp_extension import BuildExtension, CUDAExtension

    recipe = json.loads(Path("recipe.json").read_bytes())
    flags = ["-O3", *recipe["flags"]]
    extension = CUDAExtension(
        recipe["extension"],
        recipe["sources"],
        include_dirs=[str(Path(folder).resolve()) for folder in recipe["includes"]],
        extra_compile_args={"cxx": [*flags, "-g0"], "nvcc": flags + recipe["cuda_flags"]},
    )
    package = recipe["name"].replace("-", "_")
    setup(
        name=recipe["name"],
        version=recipe["version"],
        packages=find_namespace_packages(include=[package, f"{package}.*"]),
        ext_modules=[extension],
        cmdclass={"build_ext": BuildExtension},
        # setuptools would look only at the sources' dates. ninja also sees another GPU or torch.
        options={"build_ext": {"force": True}},
    )
