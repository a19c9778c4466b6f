# Every target installs what it needs. PG_MAJOR (15 to 18) or PG_CONFIG chooses the PostgreSQL.
.PHONY: all help run test bench lint install uninstall installcheck package stage console
.NOTPARALLEL:

# Without PG_CONFIG or PG_MAJOR, the target is the pg_config on the PATH, as for any extension.
all install uninstall installcheck: export PG_CONFIG ?= $(if $(PG_MAJOR),,$(shell command -v pg_config))

all: ## Build the extension and the console for PG_CONFIG
	scripts/build

help: ## List the targets
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' Makefile

run: stage console ## Try it on a throwaway server
	@scripts/run

test: ## Run all the tests; ARGS go to pytest
	scripts/setup test
	scripts/test $(ARGS)

bench: stage ## Run the benchmark; ARGS go to it
	scripts/setup bench
	scripts/python -m bench.run $(ARGS)

lint: ## Run the formatters in check mode, the linters and the type checkers
	scripts/setup lint
	scripts/lint

install: ## Install the extension and the console into PG_CONFIG, below DESTDIR if set
	scripts/install

uninstall: ## Remove what install has copied
	scripts/install --remove

installcheck: ## Check the installed extension on the running server that PGHOST names
	scripts/installcheck

package: ## Write a .deb and a tarball to dist/
	scripts/setup package
	scripts/package

stage: ## Build the extension into the private PostgreSQL that the tests use
	scripts/setup
	scripts/stage

console: ## Build the console
	scripts/setup
	cargo build --locked --release --package rate-limit-console
