from setuptools import find_packages, setup

# The source sits where it would in SGLang's tree, but ships under its own name:
# a folder in site-packages/sglang would shadow an editable SGLang.
SOURCE = "python/sglang/srt/mem_cache/mla_eviction"
PACKAGE = "sglang_mla_eviction"

setup(
    name="sglang-mla-eviction",
    version="0.3.0",
    description="Learned, cost-aware prefix cache eviction for MLA models in SGLang",
    license="Apache-2.0",
    python_requires=">=3.11",
    package_dir={PACKAGE: SOURCE},
    packages=[PACKAGE, *(f"{PACKAGE}.{name}" for name in find_packages(SOURCE))],
    # SGLang brings everything we import. Naming it here would let pip replace an
    # operator's build of SGLang, torch or triton.
    install_requires=[],
    extras_require={"plot": ["matplotlib"]},
    entry_points={
        "sglang.srt.plugins": [f"mla_eviction = {PACKAGE}.plugin:register"],
        "console_scripts": [
            f"sglang-mla-eviction = {PACKAGE}.tools.cli.main:console_script"
        ],
    },
)
