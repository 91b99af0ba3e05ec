# shellcheck shell=bash
# Sourced by the other scripts: sets the tools' install prefixes, and the variables that link Cargo builds to RocksDB.

DRYSTONE_CACHE=${DRYSTONE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/drystone}

# ROCKSDB_VERSION must equal the version that rust-librocksdb-sys bundles.
ROCKSDB_VERSION=11.8.1
ROCKSDB_PREFIX=$DRYSTONE_CACHE/rocksdb-$ROCKSDB_VERSION
VALKEY_PREFIX=$DRYSTONE_CACHE/valkey
PEERS_PREFIX=$DRYSTONE_CACHE/peers
NODEJS_PREFIX=$DRYSTONE_CACHE/nodejs
TERRAFORM_PREFIX=$DRYSTONE_CACHE/terraform
CARGO_DENY_PREFIX=$DRYSTONE_CACHE/cargo-deny
PROMTOOL_PREFIX=$DRYSTONE_CACHE/promtool

export DRYSTONE_CACHE
export ZOOKEEPER_CLASSPATH=${ZOOKEEPER_CLASSPATH:-/usr/share/java/zookeeper.jar}
export NODE_PATH=$DRYSTONE_CACHE/node/node_modules
export PATH=$DRYSTONE_CACHE/python/bin:$NODEJS_PREFIX/bin:$PATH:/usr/sbin:${CARGO_HOME:-$HOME/.cargo}/bin:$VALKEY_PREFIX/bin:$DRYSTONE_CACHE/moto/bin
PATH=$TERRAFORM_PREFIX/bin:$PATH:$CARGO_DENY_PREFIX/bin:$PEERS_PREFIX/bin:$PROMTOOL_PREFIX/usr/bin

# Without the prebuilt library, rust-rocksdb compiles its bundled copy.
if [[ -e $ROCKSDB_PREFIX/.installed ]]; then
    export ROCKSDB_LIB_DIR=$ROCKSDB_PREFIX/lib
    export ROCKSDB_INCLUDE_DIR=$ROCKSDB_PREFIX/include
    # Nested scripts source this file again, and a repeated flag would make Cargo recompile every dependency.
    if [[ ${RUSTFLAGS:-} != *"-rpath,$ROCKSDB_LIB_DIR"* ]]; then
        export RUSTFLAGS="${RUSTFLAGS:+$RUSTFLAGS }-C link-arg=-Wl,-rpath,$ROCKSDB_LIB_DIR"
    fi
fi
