# OpenSHMEM: the headers, libshmem, oshcc, oshc++ and oshrun.

PACKAGES += farspan-shmem
MPICXX ?= $(subst mpicc,mpicxx,$(MPICC))

SHMEM_BUILT := $(BUILT)/shmem
SHMEM_SONAME := libshmem.so.1
SHMEM_CFLAGS := -fPIC -fno-plt -ffunction-sections -Wall -Wextra $(if $(filter dev,$(PROFILE)),-O0,-O2)
SHMEM_LIBS := $(if $(filter yes,$(RDMA)),-libverbs -lrdmacm) -lpthread -ldl -lm
SHMEM_LINK_shmem := -L$${prefix}/lib -Wl,-rpath,$${prefix}/lib -lshmem
SHMEM_LINK_shmem-static = $${prefix}/lib/libshmem.a $(filter -L% -l%,$(shell $(MPICC) -show)) $(SHMEM_LIBS)
SHMEM_PC = sed -e 's|@PREFIX@|$(abspath $(PREFIX))|' -e 's|@LINK@|$(SHMEM_LINK_$1)|' \
	-e 's|@VERSION@|$(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)|' \
	capi/shmem/c/shmem.pc.in >"$(ROOT)/lib/pkgconfig/$1.pc"

# Only cargo knows whether these are out of date.
$(BUILT)/farspan-shmem-generate $(BUILT)/libfarspan_shmem.a: all ;

$(SHMEM_BUILT)/entries.o: $(BUILT)/farspan-shmem-generate
	mkdir -p $(@D)
	$< $(@D)
	$(CC) $(SHMEM_CFLAGS) -c $(@D)/entries.c -o $@

# One object that shows only the routines, so that it links beside other Rust libraries. Rust's
# bitcode goes, since the plug-in of an older LLVM would make `ar` fail on it.
$(SHMEM_BUILT)/libshmem.a: $(SHMEM_BUILT)/entries.o $(BUILT)/libfarspan_shmem.a
	$(LD) -r --force-group-allocation -o $(@D)/shmem.o $^
	nm -g --defined-only -j $< | grep -v '^farspan_' >$(@D)/exported
	objcopy --keep-global-symbols $(@D)/exported -R .llvmbc -R .llvmcmd $(@D)/shmem.o
	$(AR) rcs $@ $(@D)/shmem.o

# It is never unloaded, since it leaves exit and fork handlers behind.
$(SHMEM_BUILT)/$(SHMEM_SONAME): $(SHMEM_BUILT)/entries.o $(BUILT)/libfarspan_shmem.a
	$(MPICC) -shared -o $@ $^ $(SHMEM_LIBS) \
		-Wl,-soname,$(SHMEM_SONAME),--exclude-libs,ALL,--gc-sections,-z,defs,-z,nodelete

.PHONY: install-shmem
install: install-shmem
install-shmem: $(SHMEM_BUILT)/libshmem.a $(SHMEM_BUILT)/$(SHMEM_SONAME)
	install -d "$(ROOT)/bin" "$(ROOT)/include/mpp" "$(ROOT)/lib/pkgconfig"
	install -m 644 $(SHMEM_BUILT)/*.h "$(ROOT)/include"
	echo '#include "../shmem.h"' >"$(ROOT)/include/mpp/shmem.h"
	echo '#include "../shmemx.h"' >"$(ROOT)/include/mpp/shmemx.h"
	install -m 644 $^ "$(ROOT)/lib"
	ln -sf $(SHMEM_SONAME) "$(ROOT)/lib/libshmem.so"
	$(call SHMEM_PC,shmem)
	$(call SHMEM_PC,shmem-static)
	install $(BUILT)/farspan-oshrun "$(ROOT)/bin/oshrun"
	sed 's|@COMPILER@|$(shell command -v $(MPICC))|' capi/shmem/c/oshcc.in >"$(ROOT)/bin/oshcc"
	sed 's|@COMPILER@|$(or $(shell command -v $(MPICXX)),$(MPICXX))|' capi/shmem/c/oshcc.in >"$(ROOT)/bin/oshc++"
	chmod 755 "$(ROOT)/bin/oshcc" "$(ROOT)/bin/oshc++"
