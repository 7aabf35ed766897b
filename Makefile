# Builds and installs the C libraries and the commands. Rust programs need only cargo.
#
#   make install PREFIX=DIR [DESTDIR=DIR] [MPICC=mpicc.mpich] [RDMA=no] [PROFILE=dev]

PREFIX ?= /usr/local
MPICC ?= mpicc
CARGO ?= cargo
PROFILE ?= release
RDMA ?= yes

MPI_PROBE := $(shell capi/probe-mpi $(MPICC))
ifneq ($(words $(MPI_PROBE)),3)
$(error `$(MPICC)` cannot build an MPI program, or its MPI has a space in its path: set MPICC to the C compiler wrapper of your MPI)
endif
MPICC_PATH := $(strip $(abspath $(shell command -v $(firstword $(MPICC)))) $(wordlist 2,99,$(MPICC)))
MPI_INCLUDE := $(word 1,$(MPI_PROBE))
MPI_LIBRARY := $(word 2,$(MPI_PROBE))
MPI_NAME := $(word 3,$(MPI_PROBE))
MPI_LIBDIR := $(patsubst %/,%,$(dir $(MPI_LIBRARY)))
MPI_LINK := -L$(MPI_LIBDIR) -l$(patsubst lib%,%,$(firstword $(subst ., ,$(notdir $(MPI_LIBRARY)))))
# The loader finds only the system's own MPI by itself.
ifneq ($(findstring -,$(MPI_NAME)),)
export MPI_RPATH := $(MPI_LIBDIR)
endif

# Changing MPICC does not rebuild the MPI bindings, so each MPI has its own target directory.
TARGET_DIR ?= target/$(MPI_NAME)
BUILT := $(TARGET_DIR)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
FEATURES := mpi$(if $(filter yes,$(RDMA)), rdma fabric)
ROOT := $(DESTDIR)$(PREFIX)

.PHONY: all install
.DELETE_ON_ERROR:
all:

# Each part adds its crate to PACKAGES, and an `install-NAME` prerequisite to `install`.
include capi/library.mk $(wildcard capi/*/install.mk cli/install.mk)

# The mpi crate asks the wrapper for `-show`, which not all have, and prefers the MPI that
# MPI_PKG_CONFIG or CRAY_MPICH_DIR names. This stand-in leaves it no MPI but the one found above.
# Without a version, the cudarc crate would ask any nvcc for one, and fail at one that it does not know.
all:
	mkdir -p $(TARGET_DIR)
	printf '%s\n' '#!/bin/sh' '[ "$$1" != -show ] || exec echo cc -I$(MPI_INCLUDE) $(MPI_LINK)' \
		'exec $(if $(CRAY_MPICH_DIR),env CRAY_MPICH_DIR=$(CRAY_MPICH_DIR) )$(MPICC_PATH) "$$@"' >$(TARGET_DIR)/mpicc
	chmod +x $(TARGET_DIR)/mpicc
	env -u MPI_PKG_CONFIG -u CRAY_MPICH_DIR MPICC=$(abspath $(TARGET_DIR))/mpicc CUDARC_CUDA_VERSION=12000 \
		$(CARGO) build --locked --profile $(PROFILE) --target-dir $(TARGET_DIR) \
		$(addprefix -p ,$(PACKAGES)) --features "$(FEATURES)"
