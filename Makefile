# Each target first installs what it needs and the machine lacks.
#
#   PG_CONFIG  the PostgreSQL to build for (default: an installed one, else the distribution's).
#              conda:18 stands for conda-forge's 18, which is installed with micromamba
#   NEWER_PG_CONFIG   a later major version, for the tests that need two (default: conda:18)
#   ARGS       for `test-core` and `test-servers`, passed on to `cargo nextest run`.
#              For `test-long`, its stages. For `test-upgrade` and `bench`, their options
#   DESTDIR    a prefix for the paths that `install` writes
#   BASE_IMAGE what `image` builds on (default: this machine's release)
#   MINUTES, NODES, SEED   of `chaos` (default: 10, 5, and a random one)

export PG_CONFIG NEWER_PG_CONFIG DESTDIR BASE_IMAGE MINUTES NODES SEED
export PG_RING_TEST_DATA ?= $(abspath $(wildcard ../shared/data))
NODE ?= a

.PHONY: build install uninstall package image test test-core test-servers test-long test-upgrade record-release chaos lint bench demo demo-psql demo-stop
.NOTPARALLEL:

build:
	@scripts/build.sh

install:
	@scripts/install.sh

uninstall:
	@scripts/install.sh --uninstall

package:
	@scripts/package.sh

image:
	@scripts/image.sh

test: test-core test-servers

test-core:
	@scripts/test.sh core $(ARGS)

test-servers:
	@scripts/test.sh servers $(ARGS)

test-long:
	@scripts/test-long.sh $(ARGS)

test-upgrade:
	@scripts/test-upgrade.sh $(ARGS)

record-release:
	@scripts/record-release.sh

chaos:
	@scripts/chaos.sh

lint:
	@scripts/lint.sh

bench:
	@scripts/bench.sh $(ARGS)

demo:
	@scripts/demo.sh run

demo-psql:
	@scripts/demo.sh psql $(NODE)

demo-stop:
	@scripts/demo.sh stop
