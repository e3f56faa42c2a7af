# Each target first installs what it needs and the machine lacks.
#
#   PG_CONFIG  the PostgreSQL to build for (default: an installed one, else the distribution's)
#   ARGS       passed on to `cargo test`, or to the benchmark
#   DESTDIR    a prefix for the paths that `install` writes

export PG_CONFIG DESTDIR
export PG_RING_TEST_DATA ?= $(abspath $(wildcard ../shared/data))
NODE ?= a

.PHONY: build install test lint bench demo demo-psql demo-stop
.NOTPARALLEL:

build:
	@scripts/build.sh

install:
	@scripts/install.sh

test:
	@scripts/test.sh $(ARGS)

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
