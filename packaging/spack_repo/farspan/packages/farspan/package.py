from pathlib import Path

from spack.package import LibraryList, depends_on, find_libraries, license, requires, variant, version
from spack_repo.builtin.build_systems.makefile import MakefilePackage


class Farspan(MakefilePackage):
    """One-sided strided remote memory access: a drop-in libarmci for Global Arrays and NWChem,
    and OpenSHMEM 1.6."""

    # The clone that this file is in.
    git = Path(__file__).resolve().parents[5].as_uri()

    license("MIT OR Apache-2.0")

    version("main", branch="main")

    variant("rdma", default=True, description="Use RDMA on nodes that have libibverbs or libfabric")

    depends_on("c", type="build")
    depends_on("rust@1.95:", type="build")
    depends_on("binutils", type="build")
    # The MPI bindings are generated with libclang.
    depends_on("llvm+clang", type="build")
    depends_on("mpi")

    requires("platform=linux")

    def setup_build_environment(self, env):
        env.set("LIBCLANG_PATH", self.spec["llvm"].prefix.lib)
        env.set("CARGO_HOME", str(Path(self.stage.path) / "cargo"))

    @property
    def build_targets(self):
        return [
            f"PREFIX={self.prefix}",
            f"MPICC={self.spec['mpi'].mpicc}",
            f"MPICXX={self.spec['mpi'].mpicxx}",
            f"RDMA={'yes' if self.spec.satisfies('+rdma') else 'no'}",
        ]

    @property
    def install_targets(self):
        return ["install", *self.build_targets]

    @property
    def libs(self) -> LibraryList:
        return find_libraries(["libarmci", "libshmem"], root=self.prefix.lib)
