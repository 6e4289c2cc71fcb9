from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

setup(
    name="rowsum",
    packages=["rowsum"],
    ext_modules=[CppExtension("rowsum._C", ["csrc/rowsum.cpp"], extra_compile_args=["-g0"])],
    cmdclass={"build_ext": BuildExtension.with_options(no_python_abi_suffix=True)},
)
