# Builds and installs the C libraries and the commands. Rust programs need only cargo.
#
#   make install PREFIX=DIR [DESTDIR=DIR] [MPICC=mpicc.mpich] [RDMA=yes|no] [PROFILE=dev]

PREFIX ?= /usr/local
MPICC ?= mpicc
CARGO ?= cargo
PROFILE ?= release
# On where the crate has the route and the verbs headers are present.
RDMA ?= $(shell grep -q '^rdma' Cargo.toml && pkg-config --exists libibverbs librdmacm && echo yes)

# Changing MPICC does not rebuild the MPI bindings, so each MPI has its own target directory.
MPI_NAME := $(shell $(MPICC) -show | grep -qi 'openmpi\|ompi' && echo openmpi || echo mpich)
TARGET_DIR ?= target/$(MPI_NAME)
BUILT := $(TARGET_DIR)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
FEATURES := mpi$(if $(filter yes,$(RDMA)), rdma)
ROOT := $(DESTDIR)$(PREFIX)

.PHONY: all install
all:

# Each part adds its crate to PACKAGES, and an `install-NAME` prerequisite to `install`.
include $(wildcard capi/*/install.mk cli/install.mk)

all:
	MPICC=$(MPICC) $(CARGO) build --locked --profile $(PROFILE) --target-dir $(TARGET_DIR) \
		$(addprefix -p ,$(PACKAGES)) --features "$(FEATURES)"
