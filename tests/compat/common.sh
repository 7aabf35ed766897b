#!/usr/bin/env bash
# What `run` and `record` share. It installs this tree's C libraries and commands in $prefix.
set -euo pipefail
export LC_ALL=C MPICC=mpicc.openmpi
here=$PWD/tests/compat prefix=${COMPAT_PREFIX:-$PWD/build/compat} work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
[[ -n ${COMPAT_PREFIX-} ]] || make -s install PROFILE=dev MPICC=$MPICC PREFIX="$prefix"

# program ARGUMENT...: runs main.rs.
program() { FARSPAN_RANKS=3 timeout 900 cargo test -q --locked --test compat -- "$@"; }

# Lists the Rust API and the cargo features.
rust_interface() {
    # Only rustdoc gets the variable that allows JSON, because it would make cargo rebuild everything.
    printf '#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc "$@"\n' >"$work/rustdoc"
    chmod +x "$work/rustdoc"
    rm -f target/openmpi/doc/*.json
    RUSTDOC=$work/rustdoc RUSTDOCFLAGS='-Zunstable-options --output-format json --cap-lints allow' \
        cargo doc -q --locked --workspace --all-features --no-deps --target-dir target/openmpi
    "$here/rust-api" target/openmpi/doc/farspan{,_strided,_accumulate}.json
    cargo metadata --no-deps --format-version 1 | jq -r '.packages[] | select(.publish != []) |
        .name + " has the feature " + (.features | keys[]), .name + " has by default " + .features.default[]?'
}

# c_interface DIRECTORY: lists the prototypes, macros, enumerators and layouts of the headers there.
c_interface() {
    local names='[a-z_]*(armci|shmem)[a-z0-9_]*' name questions=()
    printf '#include <%s>\n' armcix.h message.h pshmem.h shmemx.h mpp/shmem.h mpp/shmemx.h >"$work/all.c"
    $MPICC -I"$1" -g -fno-eliminate-unused-debug-types -aux-info "$work/seen" -c "$work/all.c" -o "$work/all.o"
    grep -F "/* $1/" "$work/seen" | sed 's/.*\*\/ //'
    $MPICC -I"$1" -E -dM "$work/all.c" | grep -E '^#define _?(ARMCI|SHMEM)'
    $MPICC -I"$1" -E -P "$work/all.c" >"$work/all.i"
    for name in $(grep -Eow '(ARMCI|SCOPE|SHMEMX?)_[A-Z_]+ ?[,=}]?' "$work/all.i" | tr -d ' ,=}' | sort -u); do
        grep -q " $name (" "$work/seen" || questions+=(-ex "echo @$name" -ex "print/d $name")
    done
    for name in ARMCI_Group $(grep -Eow "${names}_t" "$work/all.i" | sort -u); do
        questions+=(-ex "echo @$name" -ex "ptype/o $name")
    done
    gdb -nx -batch "${questions[@]}" "$work/all.o" | tr -s ' \n' ' ' | tr @ '\n' | sed -E '/^$/d; s/[$][0-9]+//'
    echo
}

installed_files() { (cd "$prefix" && find . ! -type d | sort); }

# exported LIBRARY
exported() {
    local table=--extern-only
    [[ $1 == *.a ]] || table=--dynamic
    nm $table --defined-only --format=just-symbols "$1" | sort -u
}
