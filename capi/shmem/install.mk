# OpenSHMEM: the headers, libshmem, oshcc, oshc++ and oshrun.

PACKAGES += farspan-shmem
# The usual names, Intel's and Cray's.
MPICXX ?= $(dir $(firstword $(MPICC_PATH)))$(patsubst cc,CC,$(subst mpiicx,mpiicpx,$(subst \
	mpiicc,mpiicpc,$(subst mpicc,mpicxx,$(notdir $(firstword $(MPICC_PATH)))))))

SHMEM_BUILT := $(BUILT)/shmem
SHMEM_CFLAGS := -fPIC -fno-plt -ffunction-sections -Wall -Wextra $(if $(filter dev,$(PROFILE)),-O0,-O2)

# Only cargo knows whether these are out of date.
$(BUILT)/farspan-shmem-generate $(BUILT)/libfarspan_shmem.a: all ;
$(OBJECTS)/shmem.o: $(SHMEM_BUILT)/entries.o $(BUILT)/libfarspan_shmem.a

$(SHMEM_BUILT)/entries.o: $(BUILT)/farspan-shmem-generate
	mkdir -p $(@D)
	$< $(@D)
	$(CC) $(SHMEM_CFLAGS) -c $(@D)/entries.c -o $@

$(OBJECTS)/shmem.exported: $(SHMEM_BUILT)/entries.o
	mkdir -p $(@D)
	nm -g --defined-only -P $< | cut -d ' ' -f 1 | grep -v '^farspan_' >$@

.PHONY: install-shmem
install: install-shmem
install-shmem: $(OBJECTS)/libshmem.a $(OBJECTS)/libshmem.so.$(ABI_VERSION)
	$(call install_library,shmem,OpenSHMEM 1.6)
	install -d "$(ROOT)/bin" "$(ROOT)/include/mpp"
	install -m 644 $(SHMEM_BUILT)/*.h "$(ROOT)/include"
	echo '#include "../shmem.h"' >"$(ROOT)/include/mpp/shmem.h"
	echo '#include "../shmemx.h"' >"$(ROOT)/include/mpp/shmemx.h"
	install $(BUILT)/farspan-oshrun "$(ROOT)/bin/oshrun"
	sed 's|"@COMPILER@"|$(MPICC_PATH)|' capi/shmem/c/oshcc.in >"$(ROOT)/bin/oshcc"
	sed 's|"@COMPILER@"|$(or $(shell command -v $(MPICXX)),$(MPICXX))|' capi/shmem/c/oshcc.in >"$(ROOT)/bin/oshc++"
	chmod 755 "$(ROOT)/bin/oshcc" "$(ROOT)/bin/oshc++"
