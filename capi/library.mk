# Makes a static and a shared C library of a crate, and installs them with their pkg-config files.
#
# The part NAME gives $(OBJECTS)/NAME.o its objects and archives as prerequisites, and has a rule
# for $(OBJECTS)/NAME.exported, the list of its API's symbols.

OBJECTS := $(BUILT)/c
# It changes only when programs have to be linked again.
ABI_VERSION := 1
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
SYSTEM_LIBS := -lpthread -ldl -lm
comma := ,
MPI_RUN_PATH := $(addprefix -Wl$(comma)-rpath$(comma),$(MPI_RPATH))
MPI_LIBS := $(strip $(MPI_LINK) $(MPI_RUN_PATH))
# A wrapper's own -I comes before -isystem. Naming /usr/include would break the C++ headers.
MPI_CFLAGS := $(addprefix -isystem,$(filter-out /usr/include,$(MPI_INCLUDE)))

FILL_IN = sed -e 's|@PREFIX@|$(abspath $(PREFIX))|; s|@VERSION@|$(VERSION)|; s|@ABI_VERSION@|$(ABI_VERSION)|' \
	-e 's|@MPICC@|$(MPICC_PATH)|; s|@SYSTEM_LIBS@|$(SYSTEM_LIBS)|'

# The names that profilers wrap. Then the symbols that only one kind of MPI has, so that a program
# of the other kind links, and gets the message of mpi_check.c.
WEAK := ARMCI* armci_*
WEAK += ompi_* OMPI_* MPIR_* MPI_*_c2f MPI_*_f2c MPI_UNWEIGHTED

# One object that shows only the API, so that it links beside other Rust libraries and never
# replaces a function of the program's or of libm. Rust's bitcode goes, since the plug-in of an
# older LLVM would make `ar` fail on it.
$(OBJECTS)/%.o: $(OBJECTS)/%.exported all
	$(MPICC) -fPIC -O2 -Wall -Wextra -DWRAPPER='"$(MPICC_PATH)"' -DLIBRARY_$* -c capi/mpi_check.c -o $(@D)/$*-check.o
	sed 's/^/--require-defined=/' $< >$@.options
	$(LD) -r --force-group-allocation @$@.options -o $@ $(@D)/$*-check.o $(filter %.o,$^) $(filter %.a,$^)
	objcopy --keep-global-symbols $< -R .llvmbc -R .llvmcmd $@
	objcopy --wildcard $(WEAK:%=-W '%') $@

$(OBJECTS)/lib%.a: $(OBJECTS)/%.o
	$(AR) rcs $@ $<

# It is never unloaded, since it leaves exit and fork handlers behind.
$(OBJECTS)/lib%.so.$(ABI_VERSION): $(OBJECTS)/%.o
	$(MPICC) -shared -o $@ $< $(MPI_LIBS) $(SYSTEM_LIBS) \
		-Wl,-soname,$(@F),--gc-sections,-z,defs,-z,nodelete,-z,noexecstack,-z,relro,-z,now

# $(call pkg_config,NAME,DESCRIPTION,CFLAGS,LIBS,PRIVATE_LIBS)
pkg_config = $(FILL_IN) -e 's|@NAME@|$1|; s|@DESCRIPTION@|$2|; s|@CFLAGS@|$3|; s|@LIBS@|$4|; s|@PRIVATE@|$5|' \
	capi/library.pc.in >"$(ROOT)/lib/pkgconfig/$1.pc"

# Were the wrapper of another MPI to add its library after ours, the linker would drop it as unused,
# and mpi_check.c could not see the mistake. Nor could it if our -L led that wrapper's -lmpi to ours.
PROGRAM_MPI_LIBS := -Wl,--no-as-needed $(MPI_LIBRARY) $(MPI_RUN_PATH)
SHARED_LIBS = -L$${libdir} -Wl,-rpath,$${libdir} -l$1 $(if $3,$(PROGRAM_MPI_LIBS))
STATIC_LIBS := $(SYSTEM_LIBS) $(PROGRAM_MPI_LIBS)

# $(call install_library,NAME,DESCRIPTION,WHETHER ITS HEADERS NEED MPI)
# Programs of the first release ask for libarmci.so, so that link is needed at run time too.
define install_library
install -d "$(ROOT)/include" "$(ROOT)/lib/pkgconfig"
install -m 644 $(OBJECTS)/lib$1.a "$(ROOT)/lib"
install $(OBJECTS)/lib$1.so.$(ABI_VERSION) "$(ROOT)/lib"
ln -sf lib$1.so.$(ABI_VERSION) "$(ROOT)/lib/lib$1.so"
$(call pkg_config,$1,$2,$(if $3,$(MPI_CFLAGS)),$(SHARED_LIBS),$(STATIC_LIBS))
$(call pkg_config,$1-static,$2,$(if $3,$(MPI_CFLAGS)),-L$${libdir} -l:lib$1.a $(STATIC_LIBS))
endef
