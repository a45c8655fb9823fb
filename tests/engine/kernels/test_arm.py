import shutil
import subprocess

COMPILER = "aarch64-linux-gnu-g++"


def test_the_kernels_compile_for_arm_with_its_dot_product(pytestconfig, missing):
    if not shutil.which(COMPILER):
        missing("A compiler for Arm", "apt-get install g++-aarch64-linux-gnu")
    native, strict = (
        pytestconfig.rootpath / "engine/kernels/cpu/native",
        ["-std=c++17", "-Wall", "-Wextra", "-Werror"],
    )
    shared = ["kernels.cpp", "operands.cpp", "encoder.cpp", "experts.cpp", "recurrent.cpp"]
    subprocess.run([COMPILER, *strict, "-fsyntax-only", "-DHAS_ARM_KERNELS", *shared], cwd=native, check=True)
    target = ["-O1", "-march=armv8.2-a+dotprod", "-DINSTRUCTION_SET=arm_dotprod"]
    command = [COMPILER, *strict, *target, "-S", "-o", "-", "instruction_set.cpp"]
    assert "sdot" in subprocess.run(command, cwd=native, check=True, stdout=subprocess.PIPE, text=True).stdout
