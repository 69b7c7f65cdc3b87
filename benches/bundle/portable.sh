# shellcheck shell=bash
# Builds one program for CUDA, Vulkan and CubeCL's CPU runtime, which needs no LLVM to start. Source
# it from the repository's root.
#
# CubeCL would download LLVM and link it in, which takes the network and more room than the archive
# has. DOCS_RS stops that, and the program looks for LLVM as a shared library.

source benches/bundle/edited_copy.sh
source benches/bundle/stage.sh

PORTABLE=$TARGET_FOLDER/portable
LLVM_NAME=libLLVM.so.23.1
CUBECL_CUDA=$(realpath -m "$PORTABLE/cubecl-cuda")

prepare_portable() {
    mkdir -p "$PORTABLE"
    # CubeCL picks its CUDA compiler by a Cargo feature. This copy picks it when the program runs.
    edited_copy cubecl-cuda "$CUBECL_CUDA" src/compiler.rs \
        's/cfg!(feature = "cpp")/std::env::var_os("CUBECL_CUDA_NVRTC").is_some()/'
    # Without VK_KHR_workgroup_memory_explicit_layout, cubecl-spirv 0.11.4 gives shared memory the
    # type of its pointer and the reverse, and Debian 12's Mesa crashes on that.
    edited_copy cubecl-spirv "$PORTABLE/cubecl-spirv" src/ops/memory.rs \
        '/^fn lower_shared_implicit/,/^}/{s/let ty =/let value_ty =/;t;s/let value_ty =/let ty =/}'
    # Autotune compiles dozens of kernels for each new shape, and the tests have hundreds of shapes.
    # While a choice is pending, CubeCL runs the first kernel that works.
    edited_copy cubecl-runtime "$PORTABLE/cubecl-runtime" src/tune/tuner.rs \
        's/log::info!("Tuning {key}");/if std::env::var_os("CUBECL_NO_AUTOTUNE").is_some() { return TuneCacheResult::Pending; }/'
    cat >"$PORTABLE/dependency-rustc" <<END
#!/usr/bin/env bash
[[ ! \${CARGO_PKG_NAME-} =~ ^cubecl-(spirv|runtime)$ ]] || set -- "\${@/#"\$CARGO_MANIFEST_DIR"/"$PORTABLE/\$CARGO_PKG_NAME"}"
exec "\$@"
END
    # Unlike RUSTFLAGS, this leaves the dependencies' build scripts a real linker.
    printf '#!/bin/sh\nexec "$@" -C linker="%s"\n' "$PWD/benches/bundle/keep_objects.sh" >"$PORTABLE/rustc"
    chmod +x "$PORTABLE"/*rustc
}

portable_cargo() {
    DOCS_RS=1 CUDARC_CUDA_VERSION=12080 OBJECTS=$PORTABLE/objects \
        RUSTC_WRAPPER=$PORTABLE/dependency-rustc RUSTC_WORKSPACE_WRAPPER=$PORTABLE/rustc \
        cargo "$1" --locked --release --features cuda,vulkan,cpu,_checks,burn/autotune \
        --config "paths=['$CUBECL_CUDA']" "${@:2}"
}

# write_missing_llvm FOLDER: a library in which every function only says that LLVM is missing.
write_missing_llvm() {
    mkdir -p "$1"
    # Without the version, these would also replace the functions of the LLVM in Mesa's drivers.
    echo 'LLVM_23.1 { global: LLVM*; };' >"$PORTABLE/llvm.version"
    {
        echo '#include <stdio.h>'
        echo '#include <stdlib.h>'
        echo 'static void missing(void) { fputs("This needs LLVM 23: set LLVM_PREFIX.\n", stderr); _Exit(1); }'
        grep -rhoP 'pub fn \KLLVM[A-Z]\w+' "$(source_of llvm-sys)src" | sort -u | sed 's/.*/void &(void) { missing(); }/'
    } | cc -shared -fPIC -x c - -Wl,-soname,$LLVM_NAME,--version-script,"$PORTABLE/llvm.version" -o "$1/$LLVM_NAME"
}

# link_programs FOLDER: from the objects that portable_cargo has kept.
link_programs() {
    local libraries name
    write_missing_llvm "$1/no-llvm"
    mapfile -t libraries < <(sort -u "$PORTABLE"/objects/*/libraries)
    # Rust's own lld finds symbols in libraries in any order. Each program has Rust's allocator shim.
    cc -O1 -s -o "$1/bin/programs" benches/bundle/{main,llvm_glue}.c "$PORTABLE"/objects/*/*.o \
        "${libraries[@]}" "$1/no-llvm/$LLVM_NAME" -lm -ldl -lpthread \
        -B"$(rustc --print target-libdir)/../bin/gcc-ld" -fuse-ld=lld \
        -Wl,--gc-sections,--icf=all,--allow-multiple-definition,-z,noexecstack
    for name in unit suite codecs linear step mnist; do
        ln -s programs "$1/bin/$name"
    done
}
