# Builds the test programs, into PREFIX/tests, against the library installed in PREFIX.
#
#   make -C capi/armci/tests PREFIX=DIR [MPI=mpich] [interface]

MPI ?= openmpi
OUT := $(PREFIX)/tests
CC := mpicc.$(MPI)
CFLAGS := -g -O1 -pthread -Wall -Wextra -Werror
ARMCI := $(shell PKG_CONFIG_PATH=$(PREFIX)/lib/pkgconfig pkg-config --cflags --libs armci)
PROGRAMS := $(addprefix $(OUT)/,calls lives local progress refusals vectors global_arrays)
SHELL := bash
.SHELLFLAGS := -euo pipefail -c

.PHONY: all interface
all: $(PROGRAMS) $(OUT)/races

$(OUT)/calls: calls/*.[ch]
$(OUT)/lives: lives.c
$(OUT)/local: local.c
$(OUT)/progress: progress.c
$(OUT)/refusals: refusals.c
$(OUT)/vectors: vectors.c
$(OUT)/global_arrays: global_arrays.c
$(OUT)/global_arrays: LIBS := -lga-$(MPI) -lscalapack-$(MPI) -llapack -lblas -lgfortran

$(PROGRAMS): check.c check.h $(wildcard $(PREFIX)/include/armci*.h)
	mkdir -p $(OUT)
	$(CC) $(CFLAGS) $(filter %.c,$^) $(LIBS) $(ARMCI) -lm -o $@

# The Fortran compiler links it, since it knows the libraries of its bindings.
$(OUT)/races: races.c races.f90 check.c check.h
	mkdir -p $(OUT)
	$(foreach file,races check,$(CC) $(CFLAGS) -I$(PREFIX)/include -c $(file).c -o $(OUT)/$(file).o;)
	mpif90.$(MPI) -g races.f90 $(OUT)/{races,check}.o $(filter-out -isystem%,$(ARMCI)) -o $@

# The prototypes that the compiler saw, without their parameters' names.
prototypes = grep -io 'extern .*armci.*' $(OUT)/$1.seen | sort -u
declared = $(call prototypes,ours) | sed 's/ (.*//; s/.*[ *]//' | sort
symbols = nm -D --format=just-symbols $1 | grep -i armci | sort -u

# Holds the headers against Debian's ARMCI-MPI, the library and the tests.
interface: all
	$(CC) -std=c11 -pedantic $(CFLAGS) -I$(PREFIX)/include layout.c -aux-info $(OUT)/ours.seen -o $(OUT)/ours
	$(CC) layout.c -aux-info $(OUT)/theirs.seen -o $(OUT)/theirs
	grep -q /usr/include/armci.h $(OUT)/theirs.seen && grep -q $(PREFIX)/include $(OUT)/ours.seen
	diff <($(OUT)/theirs) <($(OUT)/ours)
	diff <($(call prototypes,theirs)) <(comm -12 <($(call prototypes,theirs)) <($(call prototypes,ours)))
	diff <($(declared)) <($(call symbols,--defined-only $(PREFIX)/lib/libarmci.so))
	diff <($(declared) | grep -iv ^p) <($(call symbols,--undefined-only $(PROGRAMS)))
