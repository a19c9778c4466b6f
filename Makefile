# PG_CONFIG, or else PG_MAJOR (15 to 18), chooses the PostgreSQL. `make help` lists the targets.
.PHONY: all install uninstall installcheck clean help run test bench lint package stage console
.NOTPARALLEL:

ifdef PG_CONFIG
override PG_MAJOR =
export PG_MAJOR
endif

# As for any extension, these install no tools, and default to the pg_config on the PATH.
all install uninstall installcheck: export PG_CONFIG ?= $(if $(PG_MAJOR),,$(shell command -v pg_config))

all: ## Build the extension and the console for PG_CONFIG
	scripts/build

install: ## Copy them into PG_CONFIG, below DESTDIR if set
	scripts/install

uninstall: ## Remove what install has copied
	scripts/install --remove

installcheck: ## Check the installed extension on the running server that PGHOST names
	scripts/installcheck

clean: ## Remove what was built in this folder
	rm -rf target dist results regression.diffs regression.out

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "%-14s%s\n", $$1, $$2 }' Makefile

# These first list the tools that they lack, and install them.

run: stage console ## Try it on a throwaway server
	@scripts/run

test: ## Run all the tests; ARGS go to pytest
	scripts/setup test
	scripts/test $(ARGS)

bench: ## Run the benchmark; ARGS go to it
	scripts/setup bench
	scripts/stage
	scripts/python -m bench.run $(ARGS)

lint: ## Run the formatters in check mode, the linters and the type checkers
	scripts/setup lint
	scripts/lint

package: ## Write a .deb and a tarball to dist/
	scripts/setup package
	scripts/package

stage: ## Build the extension into the private PostgreSQL that the tests use
	scripts/setup
	scripts/stage

console: ## Build the console
	scripts/setup
	scripts/build-console
