# PROFILE=dev builds faster, into a larger image.
PROFILE ?= release
TARGET ?= $(shell rustc -vV | sed -n 's/^host: //p')
BINARIES := moorline connect-init moorline-sidecar

# Naming the target keeps the static flag away from build scripts and macros.
export CARGO_BUILD_TARGET := $(TARGET)
export RUSTFLAGS := -C target-feature=+crt-static
export MOORLINE_BIN := $(CURDIR)/target/image/root/bin
BUILT = $(or $(CARGO_TARGET_DIR),target)/$(TARGET)/$(patsubst dev,debug,$(PROFILE))

.PHONY: demo test test-limits test-manual soak fuzz bench dist multi-arch binaries image lint

# The demo's files have a folder of their own, so that nobody takes this build for a release.
demo: PROFILE = demo
demo: image
	GZIP_LEVEL=1 scripts/dist target/demo
	@tests/demo target/demo

# SUITES picks from: unit processes stream overload pods thousand parity standalone secured soak upgrade manual current dataplane migration dist.
# FILTER picks tests by name.
test:
	@FILTER='$(FILTER)' tests/run $(SUITES)

# The long runs at the stated limits, for which CI has no time.
test-limits:
	@tests/run overload thousand

# The commands of docs/tasks, and the dashboard's queries. CI has no time for these either.
test-manual:
	@tests/run manual

# Rollouts, certificate renewals and mixed traffic for SOAK_MINUTES, which is 60 unless set.
soak:
	@tests/run soak

# PARSERS picks from: manifests annotations names locations records requests. Each is fuzzed for FUZZ_SECONDS, which is 600 unless set.
fuzz:
	@tests/fuzz/run $(PARSERS)

# PARTS picks from: http sidecar fleet admission startup scale ready check image first-run.
bench: image
	@tests/bench/run $(PARTS)

dist: image
	scripts/dist target/dist

multi-arch:
	PROFILE=$(PROFILE) scripts/multi-arch

binaries:
	@scripts/toolchain
	cargo build --locked --profile $(PROFILE) --workspace --bins

image: binaries
	@install -d -m 755 target/image/root $(MOORLINE_BIN)
	@install -s $(addprefix $(BUILT)/,$(BINARIES)) $(MOORLINE_BIN)
	@install -s $(BUILT)/lab-app target/image
	scripts/image target/image/moorline.tar moorline:dev 65532:65532 target/image/root /bin/moorline

lint:
	@scripts/toolchain
	@scripts/lint
