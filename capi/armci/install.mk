PACKAGES += farspan-armci

ARMCI_FILL_IN = sed -e 's|@PREFIX@|$(abspath $(PREFIX))|; s|@MPI_NAME@|$(MPI_NAME)|' \
	-e 's|@VERSION@|$(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)|' \
	-e 's|@STATIC_LIBS@|$(if $(filter rdma,$(FEATURES)),-lrdmacm -libverbs )-lpthread -ldl -lm|'

.PHONY: install-armci
install: install-armci
install-armci: all
	install -d "$(ROOT)/include" "$(ROOT)/lib/pkgconfig" "$(ROOT)/lib/cmake/ARMCI"
	install -m 644 capi/armci/include/*.h "$(ROOT)/include"
	install $(BUILT)/libarmci.so "$(ROOT)/lib"
# A profiler's wrappers take the place of weak names.
	objcopy --wildcard -W 'ARMCI*' -W 'armci_*' -R .llvmbc -R .llvmcmd \
		$(BUILT)/libarmci.a "$(ROOT)/lib/libarmci.a"
	$(ARMCI_FILL_IN) capi/armci/package/armci.pc.in >"$(ROOT)/lib/pkgconfig/armci.pc"
	for name in ARMCIConfig ARMCIConfigVersion; do \
		$(ARMCI_FILL_IN) capi/armci/package/$$name.cmake.in >"$(ROOT)/lib/cmake/ARMCI/$$name.cmake"; \
	done
