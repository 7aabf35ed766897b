PACKAGES += farspan-cli

.PHONY: install-cli
install: install-cli
install-cli: all
	install -D $(BUILT)/farspan "$(ROOT)/bin/farspan"
