# ARMCI: the headers, libarmci, and the files for CMake.

PACKAGES += farspan-armci

# Only cargo knows whether it is out of date.
$(BUILT)/libarmci.a: all ;
$(OBJECTS)/armci.o: $(BUILT)/libarmci.a

$(OBJECTS)/armci.exported: $(wildcard capi/armci/include/*.h)
	mkdir -p $(@D)
	$(MPICC) -E -x c capi/armci/include/armcix.h | grep -Eio '\<p?armcix?_\w+ *\(' | tr -d ' (' >$@

.PHONY: install-armci
install: install-armci
install-armci: $(OBJECTS)/libarmci.a $(OBJECTS)/libarmci.so.$(ABI_VERSION)
	$(call install_library,armci,ARMCI,mpi)
	install -m 644 capi/armci/include/*.h "$(ROOT)/include"
	install -d "$(ROOT)/lib/cmake/ARMCI"
	for file in capi/armci/package/*.cmake.in; do \
		$(FILL_IN) $$file >"$(ROOT)/lib/cmake/ARMCI/$$(basename $$file .in)"; \
	done
